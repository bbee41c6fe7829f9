"""Top-k, top-p, min-p and the Gumbel draw, without a sort.

Scores are padded with -inf to a multiple of `CHUNK`, and the best one is 0.
"""

import math
from typing import Any

from numba import float32, float64, int32
from numba.cpython.unsafe.numbers import trailing_zeros

from sameseed.kernels.cpu.elementary import exp
from sameseed.kernels.cpu.jit.memory import load, store
from sameseed.kernels.cpu.jit.vectors import (
    LANES,
    convert,
    full,
    inline,
    lane,
    reinterpret,
    to_bits,
    total,
    where,
)
from sameseed.kernels.cpu.sampler.noise import Source, gumbel, words_from
from sameseed.kernels.philox import WORD

CHUNK = 4 * LANES  # one vector of Philox blocks

# Noise lies between -2.9 and 22.9. So a token that scores below -26 can never beat the best.
_BEATEN = -3.0
_HOPELESS = -26.0
_INFINITY_BITS = 0x7F800000


@inline
def _negated(bits: int) -> Any:
    return -lane(reinterpret(full(bits, int32), float32), 0)


@inline
def top_k_floor(scores: Any, size: int, k: int) -> Any:
    """The threshold that keeps the k best scores, found by bisecting the floats' bits."""
    low, high = 0, _INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        floor, counts = _negated(middle), full(0, int32)
        for i in range(0, size, LANES):
            counts = where(load(scores + i) >= floor, counts + 1, counts)
        count = total(counts)
        if count == k:
            return floor
        if count > k:
            high = middle
        else:
            low = middle + 1
    return _negated(low)


@inline
def draw(
    scores: Any, weights: Any, size: int, floor: Any, top_p: float, min_score: Any, source: Source
) -> int:
    """Draw among the scores that reach `floor`, lie within their top-p mass and reach `min_score`.

    Top-p's threshold is never computed. If the winner lies inside the nucleus, it is the nucleus's winner
    too. If not, it and every lower score are dropped, and the draw is repeated with the same noise. That
    takes 1 + ln(1 / top_p) draws on average.
    """
    masses = full(0, float64)
    for i in range(0, size, LANES):
        score = load(scores + i)
        weight = where(score >= floor, exp(score), 0)
        store(weights + i, weight)
        masses = masses + convert(weight, float64)
    allowed = top_p * total(masses)
    floor, above = max(floor, min_score), float32(_HOPELESS)
    while True:
        token = _race(scores, weights, size, floor, above, source)
        above = scores[token]
        if top_p >= 1 or above == 0 or _mass_above(scores, weights, size, above) < allowed:
            return token  # type: ignore[no-any-return]


@inline
def drop_unreachable(scores: Any, weights: Any, size: int, floor: Any, top_p: float) -> None:
    """After `draw`, set to -inf each score that is below `floor` or outside the nucleus.

    The nucleus's edge is found by bisecting the floats' bits with the test of `draw`, so the two agree.
    """
    if top_p < 1:
        allowed = top_p * _mass_above(scores, weights, size, float32(-math.inf))
        inside, outside = 0, _INFINITY_BITS
        while inside + 1 < outside:
            middle = (inside + outside) // 2
            if _mass_above(scores, weights, size, _negated(middle)) < allowed:
                inside = middle
            else:
                outside = middle
        floor = max(floor, _negated(inside))
    for i in range(0, size, LANES):
        store(scores + i, where(load(scores + i) >= floor, load(scores + i), -math.inf))


@inline
def _mass_above(scores: Any, weights: Any, size: int, score: Any) -> Any:
    masses = full(0, float64)
    for i in range(0, size, LANES):
        masses = masses + convert(where(load(scores + i) > score, load(weights + i), 0), float64)
    return total(masses)


@inline
def _running(scores: Any, floor: Any, above: Any) -> Any:
    return (load(scores) >= floor) & (load(scores) > above)


@inline
def _race(scores: Any, weights: Any, size: int, floor: Any, above: Any, source: Source) -> int:
    """The token with the highest score plus noise. Only the few that may take the lead need a logarithm."""
    leader, lead, bar = 0, float32(_BEATEN), float32(0)
    flip = WORD if source.marked else 0
    for chunk in range(0, size, CHUNK):
        running = 0
        for i in range(0, CHUNK, LANES):
            running |= to_bits(_running(scores + (chunk + i), floor, above)) << i
        if not running:
            continue
        words = words_from(source, chunk)
        # Noise is -ln(e) for an e of at least the word's top 24 bits over 2**24, flipped for a watermark.
        hopeful = 0
        for part in range(4):
            least = convert((words[part] ^ flip) >> 8, float32)
            hopeful |= to_bits(load(weights + (chunk + part * LANES)) >= least * bar) << part * LANES
        hopeful &= running
        while hopeful:
            offset = trailing_zeros(hopeful)
            hopeful &= hopeful - 1
            word = lane(words[offset // LANES], offset % LANES) & WORD
            result = scores[chunk + offset] + gumbel(word, source.marked)
            if result > lead:
                leader, lead = chunk + offset, result
                bar = float32(0.999 * math.exp(lead) / 2**24)  # the margin covers rounding
    return leader
