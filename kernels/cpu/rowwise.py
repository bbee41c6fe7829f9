"""Norms and activations. Each task handles one row."""

import math
from typing import Annotated, Any, NamedTuple, get_args

from numba import float32

from sameseed.kernels.cpu.elementary import capped, gelu_tanh, sigmoid, silu
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers
from sameseed.kernels.cpu.jit.memory import load_first, present, store_first
from sameseed.kernels.cpu.jit.vectors import (
    LANES,
    at_least,
    at_most,
    fma,
    full,
    inline,
    lane_numbers,
    total,
    where,
)
from sameseed.kernels.operands import NONE, SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

ACTIVATIONS = get_args(Activation)
_SILU, _GELU_TANH, _SIGMOID = map(ACTIVATIONS.index, ("silu", "gelu_tanh", "sigmoid"))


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
            _add_to(x, a.add[source], width)
        normalize(x, width, a.norm, a.out[row])


@inline
def _add_to(x: Any, add: Any, width: int) -> None:
    for i in range(0, width, LANES):
        store_first(x + i, load_first(x + i, width - i) + load_first(add + i, width - i), width - i)


class Scale(NamedTuple):
    x: FloatTable
    factor: float
    out: FloatTable
    add: FloatTable


def scale(a: Scale, first: int, last: int, _: Floats) -> None:
    width = a.x.width
    for row in range(first, last):
        x = a.x[row]
        if present(a.add.data):
            _add_to(x, a.add[row], width)
        for i in range(0, width, LANES):
            store_first(a.out[row] + i, load_first(x + i, width - i) * a.factor, width - i)


class Activate(NamedTuple):
    x: FloatTable
    activation: int  # an index into ACTIVATIONS
    out: FloatTable
    times: FloatTable


def activate(a: Activate, first: int, last: int, _: Floats) -> None:
    width = a.out.width
    for row in range(first, last):
        x, out = a.x[row], a.out[row]
        for i in range(0, width, LANES):
            times = load_first(a.times[row] + i, width - i) if present(a.times.data) else full(1, float32)
            store_first(out + i, _activated(load_first(x + i, width - i), a.activation, times), width - i)


@inline
def _activated(x: Any, activation: int, times: Any) -> Any:
    if activation == _SILU:
        return silu(x) * times
    if activation == _GELU_TANH:
        return gelu_tanh(x) * times
    if activation == _SIGMOID:
        return sigmoid(x) * times
    x, times = at_most(x, SWIGLU_LIMIT), at_most(at_least(times, -SWIGLU_LIMIT), SWIGLU_LIMIT)
    return x * sigmoid(x * SWIGLU_ALPHA) * (times + 1)


class SoftCap(NamedTuple):
    logits: FloatTable
    cap: float


def soft_cap(a: SoftCap, first: int, last: int, _: Floats) -> None:
    width, cap = a.logits.width, a.cap
    for row in range(first, last):
        x = a.logits[row]
        for i in range(0, width, LANES):
            store_first(x + i, capped(load_first(x + i, width - i), cap), width - i)
