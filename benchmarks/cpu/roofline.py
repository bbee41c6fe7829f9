"""Each CPU kernel, over all the model's layers, against the machine's measured bandwidth and FLOP/s."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from numba import float32

from benchmarks.rounds import Figures, alternate, seconds
from sameseed.kernels.cpu.arena import Arena
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, compiled
from sameseed.kernels.cpu.jit.memory import load, prefetch, store
from sameseed.kernels.cpu.jit.team import Launch, Program, Team
from sameseed.kernels.cpu.jit.vectors import LANES, fma, full
from sameseed.kernels.interface import Step
from sameseed.kernels.operands import PAGE_TOKENS, Batch, KVCache
from sameseed.workers import machine
from sameseed.workers.model.decoder import Decoder, Layer

_SPINS = 100_000


@dataclass(frozen=True)
class Case:
    step: Step
    flops: float = 0
    bytes: float = 0

    def measure(self) -> Figures:
        self.step()
        time = min(seconds(self.step) for _ in range(3))
        rates = {"GFLOP/s": self.flops / time / 1e9, "GB/s": self.bytes / time / 1e9}
        return {"ms": 1000 * time} | {name: rate for name, rate in rates.items() if rate}


def compare(decoder: Decoder, rounds: int) -> dict[str, Figures]:
    cases = _limits() | {f"matmul, batch of {rows}": _matmuls(decoder, rows) for rows in (1, 4, 16, 256)}
    cases |= {
        "attention, 1 query of 1,024 keys": _attention(decoder, 1, 1, 1024),
        "attention, 16 queries of 192 keys": _attention(decoder, 16, 1, 192),
        "attention, a prompt of 1,024": _attention(decoder, 1, 1024, 1024),
    }
    cases |= _row_kernels(decoder, 256)
    return alternate({name: case.measure for name, case in cases.items()}, rounds)


class Probe(NamedTuple):
    memory: FloatTable


def _read(a: Probe, first: int, last: int, scratch: Floats) -> None:
    sums = full(0, float32)
    for row in range(first, last):
        half = a.memory.width // 2
        for i in range(0, half, LANES):
            at = a.memory[row] + i
            prefetch(at + 1024)
            prefetch(at + (half + 1024))
            sums = sums + (load(at) + load(at + half))
    store(scratch, sums)


def _multiply(_: Probe, first: int, last: int, scratch: Floats) -> None:
    factor = full(0.5, float32)
    a, b, c, d, e, f = factor, factor + 1, factor + 2, factor + 3, factor + 4, factor + first
    for _spin in range(_SPINS * (last - first)):
        a, b, c = fma(a, factor, factor), fma(b, factor, factor), fma(c, factor, factor)
        d, e, f = fma(d, factor, factor), fma(e, factor, factor), fma(f, factor, factor)
    store(scratch, a + b + c + d + e + f)


def _limits() -> dict[str, Case]:
    team, memory = Team(machine.cores()), Arena().empty(256, 1 << 18, dtype=torch.float32).fill_(1)

    def step(kernel: Any) -> Step:
        launch = Launch(compiled(kernel, torch.float32), Probe(memory), len(memory), grain=1, scratch=LANES)
        return partial(team.run, Program([launch]))

    return {
        "the machine: reading": Case(step(_read), bytes=memory.nbytes),
        "the machine: multiplying": Case(step(_multiply), flops=len(memory) * _SPINS * 6 * LANES * 2),
    }


def _matmuls(decoder: Decoder, rows: int) -> Case:
    matrices = [matrix for layer in decoder.layers for matrix in (layer.qkv, layer.out, layer.up, layer.down)]
    matrices.append(decoder.head)
    inputs = {matrix.inputs: torch.randn(rows, matrix.inputs) for matrix in matrices}
    outputs = {matrix.outputs: torch.empty(rows, matrix.outputs) for matrix in matrices}

    def step() -> None:
        for matrix in matrices:
            decoder.kernels.matmul(inputs[matrix.inputs], matrix, outputs[matrix.outputs])

    weights = sum(matrix.inputs * matrix.outputs for matrix in matrices)
    return Case(decoder.kernels.capture(step), 2 * rows * weights, weights * decoder.dtype.itemsize)


def _each_layer(decoder: Decoder, pages: int, call: Callable[[Layer, KVCache], None]) -> Step:
    caches = decoder.new_caches(pages)
    for cache in caches:
        cache.keys.normal_()
        cache.values.normal_()

    def step() -> None:
        for layer, cache in zip(decoder.layers, caches, strict=True):
            call(layer, cache)

    return decoder.kernels.capture(step)


def _batch(sequences: int, queries: int, keys: int) -> Batch:
    numbers, pages = partial(torch.arange, dtype=torch.int32), keys // PAGE_TOKENS
    positions = numbers(keys - queries, keys).repeat(sequences)
    table = torch.randperm(sequences * pages, dtype=torch.int32)
    return Batch(
        positions, positions, positions, numbers(sequences + 1) * queries, numbers(sequences) * pages, table
    )


def _attention(decoder: Decoder, sequences: int, queries: int, keys: int) -> Case:
    spec, batch, a = (
        decoder.spec,
        _batch(sequences, queries, keys),
        decoder.new_activations(sequences * queries),
    )
    a.qkv.normal_()
    step = _each_layer(
        decoder,
        len(batch.pages),
        lambda layer, cache: decoder.kernels.attend(a.qkv, layer.attention, batch, cache, a.attended),
    )
    pairs, size = int((batch.positions + 1).sum()), len(spec.layers) * spec.head_size
    return Case(step, 4 * pairs * spec.heads * size, 8 * sequences * keys * spec.kv_heads * size)


def _row_kernels(decoder: Decoder, rows: int) -> dict[str, Case]:
    k, a, batch = decoder.kernels, decoder.new_activations(rows), _batch(1, rows, rows)
    calls = {
        "norm": (lambda layer, _: k.norm(a.stream, layer.mlp_norm, a.normed, a.update), 4 * a.stream.nbytes),
        "RoPE": (
            lambda layer, cache: k.rotate_and_store(a.qkv, layer.attention, batch, cache),
            2 * a.qkv.nbytes,
        ),
        "activation": (
            lambda *_: k.activate(a.up, decoder.spec.activation, a.activated),
            a.up.nbytes + a.activated.nbytes,
        ),
    }
    return {
        f"{name}, {rows} rows": Case(
            _each_layer(decoder, len(batch.pages), call), bytes=size * len(decoder.layers)
        )
        for name, (call, size) in calls.items()
    }
