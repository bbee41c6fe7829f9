"""How a quantized matrix is stored: so that each thread of a tensor core finds its own weights side by side.

Of a tile's inputs, a thread multiplies every fourth pair, for two outputs that are 8 apart.
"""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from sameseed.kernels.gpu.launch import tiles_in
from sameseed.kernels.operands import Matrix
from sameseed.kernels.quantized import Coding, Grid, Quantized

K_TILE = tl.constexpr(128)
BLOCK = tl.constexpr(16)  # outputs are padded to whole blocks
WHOLE_ROW = 1 << 30  # one span for rows of any length, so that they share a compiled kernel

# The kinds of code. Those of 4 bits come first: a step of 0 to 15 above a table's first value, or an
# index into any other table.
STEP, INDEX, INT8, FLOAT8 = map(tl.constexpr, range(4))


def pack(weight: Quantized, bias: Tensor | None, device: torch.device) -> Matrix:
    """`data` becomes [K tiles, outputs, bytes], and each grid [groups, outputs]."""
    (outputs, inputs), coding = weight.shape, weight.coding

    def laid_out(grids: tuple[Grid, ...]) -> tuple[Grid, ...]:
        return tuple(
            Grid(_paired(grid.values.to(device)), grid.span if grid.span < inputs else WHOLE_ROW)
            for grid in grids
        )

    order = None if coding.order is None else coding.order.to(device)
    coding = replace(coding, scale=laid_out(coding.scale), offset=laid_out(coding.offset), order=order)
    return Matrix(_tiled(weight.codes.to(device), coding), outputs, inputs, bias, coding)


def _tiled(codes: Tensor, coding: Coding) -> Tensor:
    """A 32-bit word holds pairs of codes, with each pair split between the word's halves."""
    kind, (outputs, inputs) = _kind(codes.dtype, coding), codes.shape
    padded = functional.pad(codes.view(torch.uint8), (0, -inputs % K_TILE.value, 0, -outputs % BLOCK.value))
    pairs = 4 if kind is STEP else 2  # indexes are looked up first, which widens them to words of bytes
    words = padded.view(len(padded), tiles_in(inputs, K_TILE.value), -1, pairs, 4, 2)
    tiled = words.permute(1, 0, 4, 2, 5, 3).flatten(2)  # [tile, output, (thread, word, half, pair)]
    if coding.table:
        tiled = tiled[..., ::2] | tiled[..., 1::2] << 4
    return tiled.contiguous().view(codes.dtype)


def _paired(values: Tensor) -> Tensor:
    """Outputs 8 apart become neighbours."""
    padded = functional.pad(values, (0, 0, 0, -len(values) % BLOCK.value))
    return padded.reshape(-1, 2, 8, values.shape[1]).permute(3, 0, 2, 1).flatten(1).contiguous()


def _kind(codes: torch.dtype, coding: Coding) -> tl.constexpr:
    if not coding.table:
        return FLOAT8 if codes.is_floating_point else INT8
    return STEP if list(coding.table) == [coding.table[0] + code for code in range(16)] else INDEX


def coding_of(matrix: Matrix) -> Coding:
    assert matrix.coding is not None
    return matrix.coding


def arguments(matrix: Matrix) -> tuple[Any, ...]:
    """The matrix as `unpack.weights_at` takes it. A kernel is compiled for each kind, table and span.

    The codes are (words, kind, table, stored outputs), with the table's values plus 128 as the bytes of four
    words. The scale and the offset are each a tuple of (values, span).
    """

    def grids(factors: tuple[Grid, ...]) -> tuple[tuple[Tensor, tl.constexpr], ...]:
        return tuple((grid.values, tl.constexpr(grid.span)) for grid in factors)

    coding = coding_of(matrix)
    table = bytes(value + 128 for value in coding.table)
    quads = tuple(tl.constexpr(int.from_bytes(table[at : at + 4], "little")) for at in range(0, 16, 4))
    codes = matrix.data.view(torch.int32), _kind(matrix.data.dtype, coding), quads, matrix.data.shape[1]
    return codes, grids(coding.scale), grids(coding.offset)
