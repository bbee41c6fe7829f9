"""The matmul in float32, and the embedding lookup, on weights in panels of 16 outputs.

A panel holds, input by input, its 16 weights side by side. They stay in the checkpoint's type and are
widened in registers, because decoding is bound by the bytes read. Quantized weights are decoded a panel
at a time, and then multiplied in the same way.
"""

from typing import Annotated, Any, NamedTuple

import torch
from numba import float32
from torch import Tensor

from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers, Weights
from sameseed.kernels.cpu.jit.memory import present, widen
from sameseed.kernels.cpu.jit.vectors import LANES, inline, lane
from sameseed.kernels.cpu.matmul.codes import Codes, dequantize
from sameseed.kernels.cpu.matmul.panels import PANELS, Tiling, block_product, place_of
from sameseed.kernels.cpu.tiles import add_product


def float_panels(weight: Tensor) -> Tensor:
    """[outputs, inputs] as a view whose first dimension is the panels, in the order that `widen` reads."""
    if missing := -len(weight) % LANES:
        weight = torch.cat([weight, weight.new_zeros(missing, weight.shape[1])])
    pairs = 2 if weight.dtype == torch.bfloat16 else 1
    return weight.reshape(-1, pairs, LANES // pairs, weight.shape[1]).permute(0, 3, 2, 1)


class Matmul(NamedTuple):
    x: FloatTable
    panels: Weights
    bias: Floats
    out: FloatTable
    tiling: Annotated[Any, Tiling]


def matmul(a: Matmul, first: int, last: int, _scratch: Floats) -> None:
    for task in range(first, last):
        _, _, _, panel, _ = place = place_of(a, task, PANELS)
        _product(a, place, a.panels[panel], a.panels.stride)


class CodedMatmul(NamedTuple):
    x: FloatTable
    codes: Annotated[Any, Codes]
    bias: Floats
    out: FloatTable
    tiling: Annotated[Any, Tiling]


def coded_matmul(a: CodedMatmul, first: int, last: int, scratch: Floats) -> None:
    for task in range(first, last):
        row, end, _, panel, panels = place = place_of(a, task, PANELS)
        if row == end:
            continue
        _product(a, place, scratch, dequantize(a.codes, panel, panels, scratch))


@inline
def _add_input(tile: Any, inputs: Any, stride: int, weights: Any) -> Any:
    return add_product(tile, inputs, stride, widen(weights))


_product = block_product(_add_input, 1)


class Embed(NamedTuple):
    ids: Integers
    panels: Weights
    out: FloatTable
    scale: float
    add: bool


def embed(a: Embed, first: int, last: int, _: Floats) -> None:
    for row in range(first, last):
        panel, output = divmod(a.ids[row], LANES)
        weights, out = a.panels[panel], a.out[row]
        for k in range(a.out.width):
            value = lane(widen(weights + k * LANES), output) * float32(a.scale)
            out[k] = out[k] + value if a.add else value


class CodedEmbed(NamedTuple):
    ids: Integers
    codes: Annotated[Any, Codes]
    order: Integers
    out: FloatTable
    scale: float
    add: bool


def coded_embed(a: CodedEmbed, first: int, last: int, scratch: Floats) -> None:
    for row in range(first, last):
        panel, output = divmod(a.ids[row], LANES)
        dequantize(a.codes, panel, 1, scratch)
        weights, out = scratch + output, a.out[row]
        for k in range(a.out.width):
            value, column = weights[k * LANES] * float32(a.scale), a.order[k] if present(a.order) else k
            out[column] = out[column] + value if a.add else value


class Reorder(NamedTuple):
    x: FloatTable
    order: Integers
    out: FloatTable


def reorder(a: Reorder, first: int, last: int, _: Floats) -> None:
    for row in range(first, last):
        for k in range(a.x.width):
            a.out[row][k] = a.x[row][a.order[k]]
