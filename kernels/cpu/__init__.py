"""The CPU kernels: Numba code on explicit vectors, summing in float32.

A call here only records a launch. `run` and `capture` gather a whole step's launches into one program.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from sameseed.kernels.cpu import adapters, delta_rule, experts, rotary, rowwise
from sameseed.kernels.cpu import attention as attention_kernels
from sameseed.kernels.cpu.arena import Arena
from sameseed.kernels.cpu.jit.team import Launch, Program, Team, launch, launch_rows
from sameseed.kernels.cpu.jit.vectors import LANES
from sameseed.kernels.cpu.matmul import Matrices
from sameseed.kernels.cpu.sampler import sampler
from sameseed.kernels.cpu.sampler.noise import WatermarkFields
from sameseed.kernels.cpu.tiles import TILE_ROWS
from sameseed.kernels.interface import KernelCalls, Kernels
from sameseed.kernels.operands import (
    CONVOLUTION_TOKENS,
    MAX_HEAD_SIZE,
    PAGE_TOKENS,
    Activation,
    AdapterBlocks,
    Attention,
    Batch,
    Commits,
    DeltaRule,
    KVCache,
    LowRank,
    Matrix,
    Norm,
    Router,
    Routes,
    Rows,
    Samples,
    SlotTables,
    Stack,
    StateCache,
    StateMoves,
    Watermark,
)
from sameseed.kernels.quantized import Weight
from sameseed.kernels.rounding import Rounding, largest_cached

_QUERIES_A_TASK = 8 * TILE_ROWS


class NumbaKernels(Kernels):
    device = torch.device("cpu")
    arithmetic = "numba-1"

    def __init__(self, threads: int, rounding: Rounding = "float32") -> None:
        self.rounding = rounding
        if rounding != "float32":
            self.arithmetic += f" {rounding}"
        self._team = Team(threads)
        self._arena = Arena()
        self._matrices = Matrices(rounding, self._arena)
        self._recording: list[Any] | None = None  # launches, and the calls between them

    def run(self, calls: KernelCalls) -> None:
        self.capture(calls)()

    def capture(self, calls: KernelCalls) -> KernelCalls:
        self._recording = []
        try:
            calls()
            steps: list[Callable[[], object]] = []
            for are_launches, alike in groupby(self._recording, lambda each: isinstance(each, Launch)):
                run = list(alike)
                steps += [partial(self._team.run, Program(run))] if are_launches else run
        finally:
            self._recording = None

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def in_order(self, call: Callable[[], object]) -> None:
        if self._recording is None:
            call()
        else:
            self._recording.append(call)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self._matrices.pack(weight, None if bias is None else bias.float())

    def kv_cache(self, pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache:
        floats = (head_size + -head_size % LANES) * PAGE_TOKENS
        # A head's keys and values are adjacent in memory, which suits the hardware prefetcher.
        both = self._arena.empty(pages, kv_heads, 2, floats, dtype=dtype)
        return KVCache(both[:, :, 0], both[:, :, 1])

    def state_cache(self, cells: int, rule: DeltaRule) -> StateCache:
        floats = rule.key_size * (rule.value_size + -rule.value_size % LANES)
        return StateCache(
            self._arena.empty(cells, CONVOLUTION_TOKENS - 1, rule.channels, dtype=torch.float32),
            self._arena.empty(cells, rule.value_heads, floats, dtype=torch.float32),
        )

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, scale: float = 1.0, add: bool = False) -> None:
        self._add(self._matrices.embed(ids, table, out, scale, add))

    def norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, sources: Tensor | None = None
    ) -> None:
        self._add(launch_rows(rowwise.add_and_norm, rowwise.AddAndNorm(x, norm, out, add, sources), out))

    def scale(self, x: Tensor, factor: float, out: Tensor, add: Tensor | None = None) -> None:
        self._add(launch_rows(rowwise.scale, rowwise.Scale(x, factor, out, add), out))

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        self._add(*self._matrices.multiply(x, weight, out))

    def adapt(self, x: Tensor, update: LowRank, blocks: AdapterBlocks, out: Tensor) -> None:
        arguments, scratch = (
            adapters.Adapt(x, update, blocks, out),
            adapters.scratch_floats(update.a.shape[1]),
        )
        self._add(launch(adapters.adapt, arguments, blocks.adapters.shape[0], scratch=scratch))

    def activate(self, x: Tensor, activation: Activation, out: Tensor, times: Tensor | None = None) -> None:
        arguments = rowwise.Activate(x, rowwise.ACTIVATIONS.index(activation), out, times)
        self._add(launch_rows(rowwise.activate, arguments, out))

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._add(launch_rows(rowwise.soft_cap, rowwise.SoftCap(logits, cap), logits))

    def rotate_and_store(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
        dtype, kernel = cache.keys.dtype, rotary.rotate_and_store
        arguments = rotary.RotateAndStore(
            qkv, attention, batch.positions, batch.places, cache.keys, cache.values, largest_cached(dtype)
        )
        self._add(launch_rows(kernel, arguments, qkv, scratch=MAX_HEAD_SIZE, weights=dtype))

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache, out: Tensor) -> None:
        group, sequences = attention.heads // attention.kv_heads, batch.page_starts.shape[0]
        span = max(1, _QUERIES_A_TASK // group)
        spans = qkv.shape[0] // span + sequences
        arguments = attention_kernels.Attend(
            qkv, attention, batch, cache.keys, cache.values, out, sequences, span, spans
        )
        tasks, scratch = spans * attention.kv_heads, attention_kernels.scratch_floats(span * group)
        self._add(
            launch(attention_kernels.attend, arguments, tasks, scratch=scratch, weights=cache.keys.dtype)
        )

    def delta_rule(
        self, x: Tensor, rule: DeltaRule, moves: StateMoves, cache: StateCache, out: Tensor
    ) -> None:
        arguments = delta_rule.Advance(x, rule, moves, cache.recent, cache.memory, out)
        sequences, scratch = moves.loads.shape[0], delta_rule.scratch_floats(rule.key_size, rule.value_size)
        parts = 2 * rule.key_heads + rule.value_heads + 1
        self._add(
            launch(delta_rule.prepare, arguments, sequences * parts, scratch=scratch),
            launch(delta_rule.recur, arguments, sequences * rule.value_heads, scratch=scratch),
        )

    def dispatch(
        self, x: Tensor, logits: Tensor, router: Router, tokens: Tensor, routes: Routes, out: Tensor
    ) -> None:
        arguments = experts.Dispatch(x, logits, router, tokens, routes, routes.experts.shape[0], out)
        scratch = logits.shape[1] + LANES
        self._add(
            launch_rows(experts.choose, arguments, x, scratch=scratch),
            launch(experts.group, arguments, 1, scratch=scratch),
            launch_rows(experts.spread, arguments, x),
        )

    def expert_matmul(self, x: Tensor, stack: Stack, routes: Routes, out: Tensor) -> None:
        self._add(*self._matrices.multiply(x, stack.matrix, out, (routes, stack.experts)))

    def combine(
        self, x: Tensor, routes: Routes, out: Tensor, shared: Tensor | None = None, gate: Tensor | None = None
    ) -> None:
        self._add(launch_rows(experts.combine, experts.Combine(x, routes, out, shared, gate), out))

    def commit(self, commits: Commits, tables: SlotTables) -> None:
        arguments = sampler.Commit(commits.slots, commits.indexes, commits.tokens, tables)
        self._add(launch(sampler.commit, arguments, len(commits.slots), grain=len(commits.slots)))

    def sample(
        self, logits: Tensor, rows: Rows, tables: SlotTables, watermark: Watermark | None, out: Samples
    ) -> None:
        arguments = sampler.Sample(logits, rows, tables, watermark and _fields(watermark), out)
        scratch = sampler.scratch_floats(tables.vocabulary)
        self._add(launch(sampler.sample, arguments, len(logits), scratch=scratch))

    def _add(self, *launches: Launch) -> None:
        if self._recording is None:
            self._team.run(Program(list(launches)))
        else:
            self._recording += launches


def _fields(mark: Watermark) -> WatermarkFields:
    first, second = (ctypes.c_int64(key).value for key in mark.keys)
    return WatermarkFields(
        first, second, mark.second_key_below, mark.width, mark.pad, mark.history, mark.search_prompt
    )
