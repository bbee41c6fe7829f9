"""exp and its relatives on vectors. They are our own because the C library's bits vary between machines."""

import math
from typing import Any

from numba import float32, int32

from sameseed.kernels.cpu.jit.vectors import at_least, at_most, fma, full, inline, reinterpret, where

_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which lands in the low bits
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)
_LOWEST, _HIGHEST = -87.0, 88.0


@inline
def exp(x: Any) -> Any:
    """Within 2 units in the last place. 0 below -87, and no more than exp(88)."""
    clamped = at_most(at_least(x, _LOWEST), _HIGHEST)
    shifted = fma(clamped, _LOG2_E, _ROUNDER)
    twos = shifted - _ROUNDER
    rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, clamped))
    series = full(1 / 5040, float32)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = fma(series, rest, coefficient)
    power = reinterpret((reinterpret(shifted, int32) + 127) << 23, float32)
    return where(x < _LOWEST, 0, series * power)


@inline
def capped(x: Any, cap: float) -> Any:
    """cap * tanh(x / cap)"""
    return cap - (2 * cap) / (exp(x * (2 / cap)) + 1)


@inline
def sigmoid(x: Any) -> Any:
    return 1 / (exp(0 - x) + 1)


@inline
def softplus(x: Any) -> Any:
    """log(1 + exp(x)), from the series of log(1 + y) = 2 atanh(y / (2 + y)) for y = exp(-|x|)."""
    y = exp(at_most(x, 0 - x))
    ratio = y / (y + 2)
    series = full(1 / 15, float32)
    for coefficient in (1 / 13, 1 / 11, 1 / 9, 1 / 7, 1 / 5, 1 / 3, 1.0):
        series = fma(series, ratio * ratio, coefficient)
    return fma(series, ratio * 2, at_least(x, 0))


@inline
def silu(x: Any) -> Any:
    return x / (exp(0 - x) + 1)


@inline
def gelu_tanh(x: Any) -> Any:
    return x / (exp(fma(x * x, 0.044715, 1) * x * (-2 * math.sqrt(2 / math.pi))) + 1)
