"""The CPU kernels: Numba code on explicit vectors, computing in float32.

A call here only records a launch. `run` and `capture` gather a whole step's launches into one program.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sameseed.kernels.cpu import attention as attention_kernels
from sameseed.kernels.cpu import matrices, rowwise
from sameseed.kernels.cpu.arena import Arena
from sameseed.kernels.cpu.jit.launch import compiled
from sameseed.kernels.cpu.jit.team import Launch, Program, Team
from sameseed.kernels.cpu.jit.vectors import LANES
from sameseed.kernels.cpu.sampler import sampler
from sameseed.kernels.cpu.sampler.noise import WatermarkFields
from sameseed.kernels.cpu.tiles import TILE_ROWS
from sameseed.kernels.interface import KernelCalls, Kernels
from sameseed.kernels.operands import (
    PAGE_TOKENS,
    Activation,
    Attention,
    Batch,
    Commits,
    KVCache,
    Matrix,
    Norm,
    Rows,
    Samples,
    SlotTables,
    Watermark,
)

_BLOCK_FLOATS = 48 << 10  # a block of a matmul's input rows takes under half of a small L2 cache
_QUERIES_A_TASK = 8 * TILE_ROWS
_GRAIN_FLOATS = 4096  # less row-wise work than this is not worth another thread


class NumbaKernels(Kernels):
    device = torch.device("cpu")
    arithmetic = "numba-1"

    def __init__(self, threads: int) -> None:
        self._team = Team(threads)
        self._arena = Arena()
        self._recording: list[Launch] | None = None

    def run(self, calls: KernelCalls) -> None:
        self.capture(calls)()

    def capture(self, calls: KernelCalls) -> KernelCalls:
        self._recording = []
        try:
            calls()
            return partial(self._team.run, Program(self._recording))
        finally:
            self._recording = None

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape
        panels = self._arena.empty(-(-outputs // LANES), inputs * LANES, dtype=weight.dtype)
        matrices.fill_panels(weight, panels)
        return Matrix(panels, outputs, inputs, None if bias is None else bias.float())

    def kv_cache(self, pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache:
        floats = (head_size + -head_size % LANES) * PAGE_TOKENS
        # A head's keys and values are adjacent in memory, which suits the hardware prefetcher.
        both = self._arena.empty(pages, kv_heads, 2, floats, dtype=dtype)
        return KVCache(both[:, :, 0], both[:, :, 1])

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, scale: float = 1.0, add: bool = False) -> None:
        arguments = matrices.Embed(ids, table.data, out, scale, add)
        self._launch(matrices.embed, arguments, len(out), weights=table.data.dtype)

    def norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, sources: Tensor | None = None
    ) -> None:
        self._launch_rows(rowwise.add_and_norm, rowwise.AddAndNorm(x, norm, out, add, sources), out)

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        rows = x.shape[0]
        blocks = max(1, -(-rows // max(8 * TILE_ROWS, _BLOCK_FLOATS // weight.inputs)))
        block = -(-rows // (blocks * TILE_ROWS)) * TILE_ROWS
        arguments = matrices.Matmul(x, weight.data, weight.bias, out, block)
        self._launch(matrices.matmul, arguments, blocks * weight.data.shape[0], weights=weight.data.dtype)

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._launch_rows(rowwise.activate, rowwise.Activate(x, out, activation == "gelu_tanh"), out)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._launch_rows(rowwise.soft_cap, rowwise.SoftCap(logits, cap), logits)

    def rotate_and_store(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
        arguments = attention_kernels.RotateAndStore(
            qkv, attention, batch.positions, batch.places, cache.keys, cache.values
        )
        self._launch_rows(attention_kernels.rotate_and_store, arguments, qkv)

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache, out: Tensor) -> None:
        group, sequences = attention.heads // attention.kv_heads, batch.page_starts.shape[0]
        span = max(1, _QUERIES_A_TASK // group)
        spans = qkv.shape[0] // span + sequences
        arguments = attention_kernels.Attend(
            qkv, attention, batch, cache.keys, cache.values, out, sequences, span, spans
        )
        scratch = attention_kernels.scratch_floats(span * group)
        self._launch(attention_kernels.attend, arguments, spans * attention.kv_heads, scratch=scratch)

    def commit(self, commits: Commits, tables: SlotTables) -> None:
        arguments = sampler.Commit(commits.slots, commits.indexes, commits.tokens, tables)
        self._launch(sampler.commit, arguments, len(commits.slots), grain=len(commits.slots))

    def sample(
        self, logits: Tensor, rows: Rows, tables: SlotTables, watermark: Watermark | None, out: Samples
    ) -> None:
        arguments = sampler.Sample(logits, rows, tables, watermark and _fields(watermark), out)
        self._launch(
            sampler.sample, arguments, len(logits), scratch=sampler.scratch_floats(tables.vocabulary)
        )

    def _launch_rows(self, kernel: Callable[..., None], arguments: Any, rows: Tensor) -> None:
        self._launch(kernel, arguments, rows.shape[0], grain=-(-_GRAIN_FLOATS // rows.shape[1]))

    def _launch(
        self,
        kernel: Callable[..., None],
        arguments: Any,
        tasks: int,
        *,
        grain: int = 1,
        scratch: int = 0,
        weights: torch.dtype = torch.float32,
    ) -> None:
        launch = Launch(compiled(kernel, weights), arguments, tasks, grain, scratch)
        if self._recording is None:
            self._team.run(Program([launch]))
        else:
            self._recording.append(launch)


def _fields(mark: Watermark) -> WatermarkFields:
    first, second = (ctypes.c_int64(key).value for key in mark.keys)
    return WatermarkFields(
        first, second, mark.second_key_below, mark.width, mark.pad, mark.history, mark.search_prompt
    )
