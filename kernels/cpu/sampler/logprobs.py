"""A token's logprob, its rank and the likeliest alternatives, from logits or from the sampler's scores."""

import math
from typing import Any

from numba import float32, float64, int32

from sameseed.kernels.cpu.elementary import exp
from sameseed.kernels.cpu.jit.memory import load_first
from sameseed.kernels.cpu.jit.vectors import (
    LANES,
    at_least,
    convert,
    full,
    greatest,
    inline,
    lane_numbers,
    to_bits,
    total,
    where,
)


@inline
def _load(logits: Any, at: int, size: int) -> Any:
    return where(lane_numbers() < size - at, load_first(logits + at, size - at), -math.inf)


@inline
def log_total(logits: Any, size: int) -> float:
    """ln of the sum of exp."""
    peaks = full(-math.inf, float32)
    for i in range(0, size, LANES):
        peaks = at_least(peaks, _load(logits, i, size))
    peak, sums = greatest(peaks), full(0, float64)
    for i in range(0, size, LANES):
        sums = sums + convert(exp(_load(logits, i, size) - peak), float64)
    return peak + math.log(total(sums))  # type: ignore[no-any-return]


@inline
def rank(logits: Any, size: int, token: int) -> Any:
    own, likelier = logits[token], full(0, int32)
    for i in range(0, size, LANES):
        likelier = where(_load(logits, i, size) > own, likelier + 1, likelier)
    return total(likelier) + 1


@inline
def find_top(logits: Any, size: int, count: int, top: Any) -> int:
    """Write the `count` likeliest tokens to `top`, by insertion. Return how many are above -inf."""
    found, bar = 0, float32(-math.inf)
    for i in range(0, size, LANES):
        if not to_bits(_load(logits, i, size) > bar):
            continue
        for token in range(i, min(size, i + LANES)):
            if logits[token] > bar:
                found = min(count, found + 1)
                place = found - 1
                while place and logits[top[place - 1]] < logits[token]:
                    top[place] = top[place - 1]
                    place -= 1
                top[place] = token
                if found == count:
                    bar = logits[top[count - 1]]
    return found
