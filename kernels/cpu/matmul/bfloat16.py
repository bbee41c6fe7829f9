"""The matmul with inputs and weights rounded to bfloat16. Products are summed in float32, a pair at a time.

A panel holds a vector for each pair of inputs, with a word for each of its 16 outputs.
"""

from typing import Annotated, Any, NamedTuple

import torch
from numba import float32, int32
from torch import Tensor
from torch.nn import functional

from sameseed.kernels.cpu.jit.dots import PAIR_WORDS, add_pair_products
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers, IntegerTable
from sameseed.kernels.cpu.jit.memory import load, load_first, pointer_to, store, store_low_halves
from sameseed.kernels.cpu.jit.vectors import LANES, inline, lane, reinterpret, where
from sameseed.kernels.cpu.matmul.codes import Codes, dequantize
from sameseed.kernels.cpu.matmul.panels import PANELS, Tiling, block_product, place_of
from sameseed.kernels.rounding import SMALLEST_BFLOAT16, rounded_to_bfloat16


def pair_panels(weight: Tensor) -> Tensor:
    """[outputs, inputs] as a view of [panels, pairs, 16] words."""
    outputs, inputs = weight.shape
    padded = functional.pad(rounded_to_bfloat16(weight), (0, inputs % 2, 0, -outputs % LANES))
    return padded.contiguous().view(torch.int32).view(len(padded) // LANES, LANES, -1).mT


@inline
def _rounded(x: Any) -> Any:
    """The bits of the nearest bfloat16, a tie going to the even one, in the upper half of each word."""
    bits = reinterpret(x, int32)
    nearest = where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000) & -0x10000
    return where(reinterpret(nearest & 0x7FFFFFFF, float32) < SMALLEST_BFLOAT16, 0, nearest)


class RoundInputs(NamedTuple):
    x: FloatTable
    pairs: IntegerTable  # each row has room for a whole last vector


def round_inputs(a: RoundInputs, first: int, last: int, _: Floats) -> None:
    """Each task handles one row."""
    for row in range(first, last):
        for start in range(0, a.x.width, LANES):
            bits = _rounded(load_first(a.x[row] + start, a.x.width - start))
            if PAIR_WORDS == 1:
                store_low_halves(a.pairs[row] + start // 2, bits >> 16)
            else:
                store(a.pairs[row] + start, bits)


class Matmul(NamedTuple):
    x: IntegerTable  # the rounded inputs
    panels: IntegerTable
    bias: Floats
    out: FloatTable
    tiling: Annotated[Any, Tiling]


def matmul(a: Matmul, first: int, last: int, _scratch: Floats) -> None:
    for task in range(first, last):
        _, _, _, panel, _ = place = place_of(a, task, PANELS)
        _product(a, place, a.panels[panel], a.panels.stride)


class CodedMatmul(NamedTuple):
    x: IntegerTable
    codes: Annotated[Any, Codes]
    bias: Floats
    out: FloatTable
    tiling: Annotated[Any, Tiling]


def coded_matmul(a: CodedMatmul, first: int, last: int, scratch: Floats) -> None:
    pairs = pointer_to(scratch, int32)  # they overwrite floats that have already been read
    for task in range(first, last):
        row, end, _, panel, panels = place = place_of(a, task, PANELS)
        if row == end:
            continue
        stride = dequantize(a.codes, panel, panels, scratch) // 2
        for at in range(0, panels * stride, LANES):
            low, high = _rounded(load(scratch + 2 * at)), _rounded(load(scratch + (2 * at + LANES)))
            store(pairs + at, (low >> 16) | high)
        _product(a, place, pairs, stride)


@inline
def _add_pair(tile: Any, inputs: Any, stride: int, weights: Any) -> Any:
    return add_pair_products(tile, inputs, stride, load(weights))


_product = block_product(_add_pair, PAIR_WORDS)


class Embed(NamedTuple):
    ids: Integers
    panels: IntegerTable
    out: FloatTable
    scale: float
    add: bool


def embed(a: Embed, first: int, last: int, _: Floats) -> None:
    for row in range(first, last):
        panel, output = divmod(a.ids[row], LANES)
        words, out = a.panels[panel], a.out[row]
        for k in range(a.out.width):
            pairs = load(words + (k >> 1) * LANES)
            value = lane(reinterpret(pairs & -0x10000 if k & 1 else pairs << 16, float32), output) * float32(
                a.scale
            )
            out[k] = out[k] + value if a.add else value
