"""Weights in panels of 16 outputs, and the two kernels that read them.

A panel holds, input by input, its 16 weights side by side. They stay in the checkpoint's type and are
widened in registers, because decoding is bound by the bytes read.
"""

from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import float32
from numba.extending import intrinsic
from torch import Tensor

from sameseed.kernels.cpu.jit.launch import BFLOAT16, FLOAT16, Floats, FloatTable, Integers, Weights
from sameseed.kernels.cpu.jit.memory import load_first, prefetch, present, store_first
from sameseed.kernels.cpu.jit.vectors import FLOATS, LANES, full, instruction, lane, shuffled
from sameseed.kernels.cpu.tiles import add_product, any_height, next_height

_HALF = LANES // 2
_AHEAD = 128 * LANES


def fill_panels(weight: Tensor, panels: Tensor) -> None:
    """Copy [outputs, inputs] into [panels, inputs * 16]."""
    count, inputs = len(panels), weight.shape[1]
    if missing := count * LANES - len(weight):
        weight = torch.cat([weight, weight.new_zeros(missing, inputs)])
    # Outputs i and i + 8 of a bfloat16 panel share a word: a shift widens one, and a mask the other.
    pairs = 2 if weight.dtype == torch.bfloat16 else 1
    source = weight.reshape(count, pairs, LANES // pairs, inputs).permute(0, 3, 2, 1)
    panels.view(source.shape).copy_(source)


@intrinsic
def _widen(_: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, at: Any) -> Any:
        def read(element: Any, count: int) -> Any:
            return builder.load(builder.bitcast(at, ir.VectorType(element, count).as_pointer()), align=2)

        floats = context.get_value_type(FLOATS)
        if pointer.dtype == BFLOAT16:
            words = read(ir.IntType(32), _HALF)
            low = builder.shl(words, ir.Constant(words.type, [16] * _HALF))
            high = builder.and_(words, ir.Constant(words.type, [-1 << 16] * _HALF))
            return builder.bitcast(shuffled(builder, low, high, range(LANES)), floats)
        if pointer.dtype == FLOAT16:
            return builder.fpext(read(ir.HalfType(), LANES), floats)
        return read(ir.FloatType(), LANES)

    return instruction(FLOATS, (pointer,), emit)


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
        column = panel * LANES
        columns = a.out.width - column
        bias = load_first(a.bias + column, columns) if present(a.bias) else full(0, float32)
        row, end = block * a.block, min(a.x.rows, (block + 1) * a.block)
        ahead = _AHEAD if end - row <= 2 else a.panels.stride
        while row < end:
            height = next_height(end - row)
            _multiply(height, a.x, row, a.panels[panel], ahead, bias, a.out, column)
            row += height


@any_height
def _multiply(tile: Any, x: Any, row: int, panel: Any, ahead: int, bias: Any, out: Any, column: int) -> None:
    inputs = x[row]
    for k in range(x.width):
        prefetch(panel + (k * LANES + ahead))
        tile = add_product(tile, inputs + k, x.stride, _widen(panel + k * LANES))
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
            value = lane(_widen(weights + k * LANES), output) * float32(a.scale)
            out[k] = out[k] + value if a.add else value
