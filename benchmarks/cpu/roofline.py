"""Each CPU kernel, over all the model's layers, against the machine's measured bandwidth and FLOP/s."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from numba import float32

from benchmarks.rounds import Figures, alternate, seconds
from harness.synthetic import batch_for
from sameseed.kernels.cpu.arena import Arena
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, compiled
from sameseed.kernels.cpu.jit.memory import load, prefetch, store
from sameseed.kernels.cpu.jit.team import Launch, Program, Team
from sameseed.kernels.cpu.jit.vectors import LANES, fma, full
from sameseed.kernels.interface import KernelCalls
from sameseed.kernels.operands import PAGE_TOKENS, KVCache
from sameseed.workers import machine
from sameseed.workers.model.blocks.mlp import activate
from sameseed.workers.model.decoder import Decoder, Layer

_SPINS = 100_000


@dataclass(frozen=True)
class Case:
    step: KernelCalls
    flops: float = 0
    bytes: float = 0

    def measure(self) -> Figures:
        self.step()
        time = min(seconds(self.step) for _ in range(3))
        rates = {"GFLOP/s": self.flops / time / 1e9, "GB/s": self.bytes / time / 1e9}
        return {"ms": 1000 * time} | {name: rate for name, rate in rates.items() if rate}


def compare(decoder: Decoder, rounds: int) -> dict[str, Figures]:
    cases = limits() | {f"matmul, batch of {rows}": _matmuls(decoder, rows) for rows in (1, 4, 16, 256)}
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


def limits() -> dict[str, Case]:
    team, memory = Team(machine.cores()), Arena().empty(256, 1 << 18, dtype=torch.float32).fill_(1)

    def step(kernel: Any) -> KernelCalls:
        launch = Launch(compiled(kernel, torch.float32), Probe(memory), len(memory), grain=1, scratch=LANES)
        return partial(team.run, Program([launch]))

    return {
        "the machine: reading": Case(step(_read), bytes=memory.nbytes),
        "the machine: multiplying": Case(step(_multiply), flops=len(memory) * _SPINS * 6 * LANES * 2),
    }


def _matmuls(decoder: Decoder, rows: int) -> Case:
    matrices = [*decoder.layer_matrices, decoder.head.matrix]
    inputs = {matrix.inputs: torch.randn(rows, matrix.inputs) for matrix in matrices}
    outputs = {matrix.outputs: torch.empty(rows, matrix.outputs) for matrix in matrices}

    def step() -> None:
        for matrix in matrices:
            decoder.kernels.matmul(inputs[matrix.inputs], matrix, outputs[matrix.outputs])

    weights = sum(matrix.inputs * matrix.outputs for matrix in matrices)
    return Case(decoder.kernels.capture(step), 2 * rows * weights, sum(matrix.nbytes for matrix in matrices))


def _each_layer(decoder: Decoder, pages: int, call: Callable[[Layer, KVCache], None]) -> KernelCalls:
    caches = decoder.new_caches(lambda _: pages)
    for cache in caches:
        cache.keys.normal_()
        cache.values.normal_()

    def step() -> None:
        for layer, cache in zip(decoder.layers, caches, strict=True):
            call(layer, cache)

    return decoder.kernels.capture(step)


def _attention(decoder: Decoder, sequences: int, queries: int, keys: int) -> Case:
    spec, batch = decoder.spec, batch_for(sequences, keys, queries, 1, decoder.kernels.device)
    a = decoder.new_activations(sequences * queries)
    qkv, attended = a.of(decoder.layers[0].mixer)
    qkv.normal_()
    step = _each_layer(
        decoder,
        len(batch.pages),
        lambda layer, cache: decoder.kernels.attend(qkv, layer.mixer.attention, batch, cache, attended),
    )
    pairs, size = int((batch.positions + 1).sum()), len(spec.layers) * spec.head_size
    return Case(step, 4 * pairs * spec.heads * size, sequences * keys / PAGE_TOKENS * decoder.cache_bytes[0])


def _row_kernels(decoder: Decoder, rows: int) -> dict[str, Case]:
    k, a = decoder.kernels, decoder.new_activations(rows)
    batch = batch_for(1, rows, rows, 1, k.device)
    (qkv, _), (up, activated) = a.of(decoder.layers[0].mixer), a.of(decoder.layers[0].feed_forwards[0])
    calls = {
        "norm": (
            lambda layer, _: k.norm(a.stream, layer.mixer.norm, a.normed, a.update),
            4 * a.stream.nbytes,
        ),
        "RoPE": (
            lambda layer, cache: k.rotate_and_store(qkv, layer.mixer.attention, batch, cache),
            2 * qkv.nbytes,
        ),
        "activation": (
            lambda *_: activate(k, up, decoder.spec.activation, activated),
            up.nbytes + activated.nbytes,
        ),
    }
    return {
        f"{name}, {rows} rows": Case(
            _each_layer(decoder, len(batch.pages), call), bytes=size * len(decoder.layers)
        )
        for name, (call, size) in calls.items()
    }
