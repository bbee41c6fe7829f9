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
from sameseed.kernels.cpu.jit.memory import load, load_first, pointer_to, prefetch, store, store_low_halves
from sameseed.kernels.cpu.jit.vectors import LANES, inline, lane, reinterpret, where
from sameseed.kernels.cpu.matmul.codes import Codes, dequantize
from sameseed.kernels.cpu.matmul.floats import bias_at, prefetch_distance, store_tile
from sameseed.kernels.cpu.tiles import any_height, next_height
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
    pairs: IntegerTable
    panels: IntegerTable
    bias: Floats
    out: FloatTable
    block: int


def matmul(a: Matmul, first: int, last: int, _: Floats) -> None:
    """Each task multiplies one block of rows by one panel."""
    for task in range(first, last):
        block, panel = divmod(task, a.panels.rows)
        _multiply_block(a, block, panel, a.panels[panel], a.panels.stride)


class CodedMatmul(NamedTuple):
    pairs: IntegerTable
    codes: Annotated[Any, Codes]
    bias: Floats
    out: FloatTable
    block: int


def coded_matmul(a: CodedMatmul, first: int, last: int, scratch: Floats) -> None:
    for task in range(first, last):
        block, panel = divmod(task, a.codes.panels.rows)
        weights = dequantize(a.codes, panel, scratch)
        words = pointer_to(weights, int32)  # they take the place of weights that have already been read
        for at in range(0, a.pairs.width // PAIR_WORDS * LANES, LANES):
            low, high = _rounded(load(weights + 2 * at)), _rounded(load(weights + (2 * at + LANES)))
            store(words + at, (low >> 16) | high)
        _multiply_block(a, block, panel, words, 0)


@inline
def _multiply_block(a: Any, block: int, panel: int, words: Any, panel_stride: int) -> None:
    row, end, column = block * a.block, min(a.out.rows, (block + 1) * a.block), panel * LANES
    bias, ahead = bias_at(a.bias, column, a.out.width - column), prefetch_distance(end - row, panel_stride)
    while row < end:
        height = next_height(end - row)
        _multiply(height, a.pairs, row, words, ahead, bias, a.out, column)
        row += height


@any_height
def _multiply(tile: Any, x: Any, row: int, panel: Any, ahead: int, bias: Any, out: Any, column: int) -> None:
    inputs = x[row]
    for pair in range(x.width // PAIR_WORDS):
        prefetch(panel + (pair * LANES + ahead))
        tile = add_pair_products(tile, inputs + pair * PAIR_WORDS, x.stride, load(panel + pair * LANES))
    store_tile(tile, bias, out, row, column)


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
