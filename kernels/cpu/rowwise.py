"""Norms and activations. Each task handles one row."""

import math
from typing import Annotated, Any, NamedTuple

from numba import float32

from sameseed.kernels.cpu.elementary import capped, gelu_tanh, silu
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers
from sameseed.kernels.cpu.jit.memory import load_first, present, store_first
from sameseed.kernels.cpu.jit.vectors import LANES, fma, full, inline, lane_numbers, total, where
from sameseed.kernels.operands import NONE


class NormFields:
    weight: Floats
    bias: Floats
    eps: float


@inline
def normalize(x: Any, width: int, norm: NormFields, out: Any) -> None:
    weight, bias, mean = norm.weight, norm.bias, float32(0)
    if present(bias):
        sums = full(0, float32)
        for i in range(0, width, LANES):
            sums = sums + load_first(x + i, width - i)
        mean = total(sums) / float32(width)
    squares = full(0, float32)
    for i in range(0, width, LANES):
        centred = where(lane_numbers() < width - i, load_first(x + i, width - i) - mean, 0)
        squares = fma(centred, centred, squares)
    factor = 1 / math.sqrt(total(squares) / width + norm.eps)
    for i in range(0, width, LANES):
        scaled = (load_first(x + i, width - i) - mean) * factor * load_first(weight + i, width - i)
        store_first(out + i, scaled + load_first(bias + i, width - i) if present(bias) else scaled, width - i)


class AddAndNorm(NamedTuple):
    x: FloatTable
    norm: Annotated[Any, NormFields]
    out: FloatTable
    add: FloatTable
    sources: Integers


def add_and_norm(a: AddAndNorm, first: int, last: int, _: Floats) -> None:
    width = a.x.width
    for row in range(first, last):
        source = a.sources[row] if present(a.sources) else row
        if source == NONE:
            continue
        x = a.x[source]
        if present(a.add.data):
            add = a.add[source]
            for i in range(0, width, LANES):
                store_first(x + i, load_first(x + i, width - i) + load_first(add + i, width - i), width - i)
        normalize(x, width, a.norm, a.out[row])


class Activate(NamedTuple):
    x: FloatTable
    out: FloatTable
    gelu: bool


def activate(a: Activate, first: int, last: int, _: Floats) -> None:
    width, gelu = a.out.width, a.gelu
    gated = a.x.width > width
    for row in range(first, last):
        x, out = a.x[row], a.out[row]
        for i in range(0, width, LANES):
            gate = load_first(x + i, width - i)
            gate = gelu_tanh(gate) if gelu else silu(gate)
            store_first(out + i, gate * load_first(x + (width + i), width - i) if gated else gate, width - i)


class SoftCap(NamedTuple):
    logits: FloatTable
    cap: float


def soft_cap(a: SoftCap, first: int, last: int, _: Floats) -> None:
    width, cap = a.logits.width, a.cap
    for row in range(first, last):
        x = a.logits[row]
        for i in range(0, width, LANES):
            store_first(x + i, capped(load_first(x + i, width - i), cap), width - i)
