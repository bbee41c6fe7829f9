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
from sameseed.kernels.cpu.jit.memory import load_first, prefetch, present, store_first, widen
from sameseed.kernels.cpu.jit.vectors import LANES, full, inline, lane
from sameseed.kernels.cpu.matmul.codes import Codes, dequantize
from sameseed.kernels.cpu.tiles import add_product, any_height, next_height

_AHEAD = 128 * LANES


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
    block: int  # rows in a block, which stays in the L2 cache while every panel multiplies it


def matmul(a: Matmul, first: int, last: int, _: Floats) -> None:
    """Each task multiplies one block of rows by one panel."""
    for task in range(first, last):
        block, panel = divmod(task, a.panels.rows)
        _multiply_block(a, block, panel, a.panels[panel], a.panels.stride)


class CodedMatmul(NamedTuple):
    x: FloatTable
    codes: Annotated[Any, Codes]
    bias: Floats
    out: FloatTable
    block: int


def coded_matmul(a: CodedMatmul, first: int, last: int, scratch: Floats) -> None:
    for task in range(first, last):
        block, panel = divmod(task, a.codes.panels.rows)
        _multiply_block(a, block, panel, dequantize(a.codes, panel, scratch), 0)


@inline
def _multiply_block(a: Any, block: int, panel: int, weights: Any, panel_stride: int) -> None:
    row, end, column = block * a.block, min(a.x.rows, (block + 1) * a.block), panel * LANES
    bias, ahead = bias_at(a.bias, column, a.out.width - column), prefetch_distance(end - row, panel_stride)
    while row < end:
        height = next_height(end - row)
        _multiply(height, a.x, row, weights, ahead, bias, a.out, column)
        row += height


@any_height
def _multiply(tile: Any, x: Any, row: int, panel: Any, ahead: int, bias: Any, out: Any, column: int) -> None:
    inputs = x[row]
    for k in range(x.width):
        prefetch(panel + (k * LANES + ahead))
        tile = add_product(tile, inputs + k, x.stride, widen(panel + k * LANES))
    store_tile(tile, bias, out, row, column)


@inline
def prefetch_distance(rows: int, panel_stride: int) -> int:
    """Many rows take long enough to fetch the whole next panel meanwhile."""
    return min(_AHEAD, panel_stride) if rows <= 2 else panel_stride


@inline
def bias_at(bias: Any, column: int, columns: int) -> Any:
    return load_first(bias + column, columns) if present(bias) else full(0, float32)


@inline
def store_tile(tile: Any, bias: Any, out: Any, row: int, column: int) -> None:
    for offset in range(len(tile)):
        store_first(out[row + offset] + column, tile[offset] + bias, out.width - column)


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
        weights, out = dequantize(a.codes, panel, scratch) + output, a.out[row]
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
