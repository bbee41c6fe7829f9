"""Lays out each matrix, and picks the kernels that read it: by its format, and by the inputs' rounding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sameseed.kernels.cpu.arena import Arena
from sameseed.kernels.cpu.jit.dots import PAIR_WORDS, flips_top_bit
from sameseed.kernels.cpu.jit.team import Launch, launch, launch_rows
from sameseed.kernels.cpu.jit.vectors import LANES
from sameseed.kernels.cpu.matmul import bfloat16, floats, int8
from sameseed.kernels.cpu.matmul.codes import Codes, dequantize_floats, grid_floats, pack_codes
from sameseed.kernels.cpu.matmul.panels import PANELS, Tiling
from sameseed.kernels.cpu.tiles import TILE_ROWS
from sameseed.kernels.operands import Matrix, Routes
from sameseed.kernels.quantized import Quantized, Weight
from sameseed.kernels.rounding import Rounding

_BLOCK_WORDS = 48 << 10  # a block of a matmul's input rows takes under half of a small L2 cache

Groups = tuple[Routes, range]  # of the rows, and the experts that a stack holds
_Tile = Callable[[int, int], tuple[Tiling, int]]  # `_tiling`, given its first arguments


@dataclass(frozen=True, kw_only=True)
class CodedMatrix(Matrix):
    codes: Codes


class Matrices:
    def __init__(self, rounding: Rounding, arena: Arena) -> None:
        self._rounding, self._arena = rounding, arena
        self._buffers: dict[torch.dtype, Tensor] = {}

    def pack(self, weight: Weight, bias: Tensor | None) -> Matrix:
        outputs, inputs = weight.shape
        if isinstance(weight, Quantized):
            coding = weight.coding.with_values(lambda values: self._keep(floats.float_panels(values)))
            codes = pack_codes(weight, coding, self._arena.empty)
            return CodedMatrix(codes.panels, outputs, inputs, bias, coding, codes=codes)
        lay_out = bfloat16.pair_panels if self._rounding == "bfloat16" else floats.float_panels
        return Matrix(self._keep(lay_out(weight)), outputs, inputs, bias)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, scale: float, add: bool) -> Launch:
        if isinstance(table, CodedMatrix):
            coded = floats.CodedEmbed(ids, table.codes, _order(table), out, scale, add)
            return launch(floats.coded_embed, coded, len(out), scratch=dequantize_floats(table.codes, 1))
        if self._rounding == "bfloat16":
            return launch(bfloat16.embed, bfloat16.Embed(ids, table.data, out, scale, add), len(out))
        arguments = floats.Embed(ids, table.data, out, scale, add)
        return launch(floats.embed, arguments, len(out), weights=table.data.dtype)

    def multiply(
        self, x: Tensor, weight: Matrix, out: Tensor, groups: Groups | None = None
    ) -> Iterator[Launch]:
        if (order := _order(weight)) is not None:
            x, unordered = self._buffer(x.shape[0], weight.inputs, torch.float32), x
            yield launch_rows(floats.reorder, floats.Reorder(unordered, order, x), x)
        tile = partial(_tiling, x.shape[0], weight.data.shape[0], groups)
        if self._rounding == "bfloat16":
            yield from self._in_bfloat16(x, weight, out, tile)
        elif not isinstance(weight, CodedMatrix):
            tiling, tasks = tile(weight.inputs, PANELS)
            arguments = floats.Matmul(x, weight.data, weight.bias, out, tiling)
            yield launch(floats.matmul, arguments, tasks, weights=weight.data.dtype)
        elif self._rounding == "int8" and not weight.codes.float8:
            yield from self._in_int8(x, weight, out, tile)
        else:
            tiling, tasks = tile(weight.inputs, PANELS)
            coded = floats.CodedMatmul(x, weight.codes, weight.bias, out, tiling)
            yield launch(floats.coded_matmul, coded, tasks, scratch=dequantize_floats(weight.codes, PANELS))

    def _in_bfloat16(self, x: Tensor, weight: Matrix, out: Tensor, tile: _Tile) -> Iterator[Launch]:
        rows, words = x.shape[0], -(-weight.inputs // 2) * PAIR_WORDS
        pairs = self._buffer(rows, words + LANES + -words % LANES, torch.int32)[:, :words]
        yield launch_rows(bfloat16.round_inputs, bfloat16.RoundInputs(x, pairs), x)
        tiling, tasks = tile(words, PANELS)
        if isinstance(weight, CodedMatrix):
            coded = bfloat16.CodedMatmul(pairs, weight.codes, weight.bias, out, tiling)
            yield launch(bfloat16.coded_matmul, coded, tasks, scratch=dequantize_floats(weight.codes, PANELS))
        else:
            yield launch(
                bfloat16.matmul, bfloat16.Matmul(pairs, weight.data, weight.bias, out, tiling), tasks
            )

    def _in_int8(self, x: Tensor, weight: CodedMatrix, out: Tensor, tile: _Tile) -> Iterator[Launch]:
        rows, codes = x.shape[0], weight.codes
        # Inputs are rounded 32 at a time, which may write one block of 16 too many.
        records = self._buffer(codes.blocks + 1, rows * int8.RECORD, torch.int32)
        zero = 0 if flips_top_bit(codes.small) else codes.zero
        yield launch_rows(int8.round_inputs, int8.RoundInputs(x, records, codes.span, zero), x)
        tiling, tasks = tile(codes.blocks * int8.RECORD, 1)
        arguments = int8.Matmul(records, codes, weight.bias, out, tiling)
        yield launch(int8.matmul, arguments, tasks, scratch=grid_floats(codes) + tiling.block * LANES)

    def _keep(self, panels: Tensor) -> Tensor:
        return self._arena.empty(*panels.shape, dtype=panels.dtype).copy_(panels).flatten(1)

    def _buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Room for a prepared input. Every matmul reuses it, since launches run one after another."""
        buffer = self._buffers.get(dtype)
        if buffer is None or buffer.shape[0] < rows * width:
            buffer = self._buffers[dtype] = self._arena.empty(2 * rows * width, dtype=dtype)
        return buffer.as_strided((rows, width), (width, 1))


def _order(weight: Matrix) -> Tensor | None:
    return weight.coding.order if weight.coding else None


def _tiling(
    rows: int, panels: int, groups: Groups | None, row_words: int, task_panels: int
) -> tuple[Tiling, int]:
    """With the number of tasks."""
    if groups:
        routes, held = groups
        blocks, tokens = routes.experts.shape[0], routes.places.shape[0]
        tiling = Tiling(tokens, panels // len(held), routes.experts, routes.starts, held.start, len(held))
    else:
        blocks = max(1, -(-rows // max(8 * TILE_ROWS, _BLOCK_WORDS // row_words)))
        tiling = Tiling(-(-rows // (blocks * TILE_ROWS)) * TILE_ROWS, panels)
    return tiling, blocks * -(-tiling.panels // task_panels)
