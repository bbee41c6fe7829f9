"""Where a row's Gumbel noise comes from: its seed and position, or a watermark key and its context."""

import math
from typing import Any, NamedTuple

from numba import float32, int32

from sameseed.kernels.cpu.jit.vectors import full, inline, interleave, lane, lane_numbers, multiply_high
from sameseed.kernels.operands import Whole
from sameseed.kernels.philox import CONTEXT_TAG, DRAW, KEY_STEPS, MULTIPLIERS, ROUNDS, ROUTE, TOKEN_TAG, WORD


class WatermarkFields(NamedTuple):
    """A `Watermark`, with its keys as signed integers. A width of 0 stands for none."""

    first_key: int
    second_key: int
    second_key_below: int
    width: int
    pad: bool
    history: int
    search_prompt: bool


class Source(NamedTuple):
    """The word for token t is lane t % 4 of the Philox block with counter (t // 4, b, c, d)."""

    b: int
    c: int
    d: int
    key_low: int
    key_high: int
    marked: bool


@inline
def _philox(a: Any, b: Any, c: Any, d: Any, low: int, high: int) -> tuple[Any, Any, Any, Any]:
    for _ in range(ROUNDS):
        a, b, c, d = (
            multiply_high(c, MULTIPLIERS[1]) ^ b ^ low,
            c * MULTIPLIERS[1],
            multiply_high(a, MULTIPLIERS[0]) ^ d ^ high,
            a * MULTIPLIERS[0],
        )
        low, high = low + KEY_STEPS[0], high + KEY_STEPS[1]
    return a, b, c, d


@inline
def _block(a: int, b: int, c: int, d: int, low: int, high: int) -> tuple[int, int, int, int]:
    w, x, y, z = _philox(full(a, int32), full(b, int32), full(c, int32), full(d, int32), low, high)
    return lane(w, 0) & WORD, lane(x, 0) & WORD, lane(y, 0) & WORD, lane(z, 0) & WORD


@inline
def words_from(source: Source, token: int) -> tuple[Any, Any, Any, Any]:
    """The words of 64 tokens, as four vectors."""
    counter = full(source.b, int32), full(source.c, int32), full(source.d, int32)
    a, b, c, d = _philox(lane_numbers() + token // 4, *counter, source.key_low, source.key_high)
    even, odd = interleave(a, c), interleave(b, d)
    return interleave(even[0], odd[0]) + interleave(even[1], odd[1])  # type: ignore[no-any-return]


@inline
def gumbel(word: int, marked: bool) -> Any:
    """In float64, whose differences between C libraries all but vanish in the rounding to float32."""
    if marked:
        u = float32(((word >> 8) + 1) / (2**24 + 1))
        return float32(-math.log(-math.log(u + 0.0)))
    return float32(-math.log(-math.log1p(-min((word + 0.5) / 2**32, 1 - 2.0**-24))))


@inline
def source_of(
    wholes: Any, position: int, history: Any, drafts: Any, depth: int, mark: WatermarkFields
) -> Source:
    low, high = wholes[Whole.KEY_LOW.value] & WORD, wholes[Whole.KEY_HIGH.value] & WORD
    seeded = Source(position + 0, DRAW + 0, 0, low, high, False)
    if not (mark.width and wholes[Whole.WATERMARKING.value]) or (position < mark.width and not mark.pad):
        return seeded
    reply_start = wholes[Whole.PROMPT_LENGTH.value] + 0
    end = reply_start + position
    tokens = (history, drafts, end - depth)
    if _seen_before(tokens, reply_start, end, mark):
        return seeded

    second = _block(0, position, ROUTE, 0, low, high)[0] < mark.second_key_below
    key = mark.second_key if second else mark.first_key
    low, high = key & WORD, key >> 32 & WORD
    a, b, c, d = CONTEXT_TAG, mark.width, 0, 0
    for offset in range(0, mark.width, 4):
        at = end - mark.width + offset
        a, b, c, d = _block(
            a ^ _token(tokens, reply_start, at),
            b ^ (_token(tokens, reply_start, at + 1) if at + 1 < end else WORD - 1),
            c ^ (_token(tokens, reply_start, at + 2) if at + 2 < end else WORD - 2),
            d ^ (_token(tokens, reply_start, at + 3) if at + 3 < end else WORD - 3),
            low ^ offset,
            high,
        )
    return Source(a, b, c, low ^ d, high ^ TOKEN_TAG, True)


@inline
def _token(tokens: Any, start: int, index: int) -> Any:
    history, drafts, committed = tokens
    return -1 if index < start else history[index] if index < committed else drafts[index - committed]


@inline
def _seen_before(tokens: Any, reply_start: int, end: int, mark: WatermarkFields) -> bool:
    start = 0 if mark.search_prompt else reply_start
    for earlier in range(max(start, end - mark.history), end):
        back = 1
        while back <= mark.width and _token(tokens, start, earlier - back) == _token(
            tokens, reply_start, end - back
        ):
            back += 1
        if back > mark.width:
            return True
    return False
