"""Gumbel noise, and each row's Philox counter and key: the seed's or a watermark's."""

import triton
import triton.language as tl

from sameseed.kernels.gpu.constants import (
    CONTEXT_TAG,
    DRAW,
    KEY_HIGH,
    KEY_LOW,
    NONE,
    PROMPT_LENGTH,
    ROUTE,
    TOKEN_TAG,
    WATERMARKING,
)
from sameseed.kernels.gpu.launch import kernel, power_of_two
from sameseed.kernels.gpu.sampler.scratch import DIVISOR, MARKED, NOISE, SCALES, Scratch
from sameseed.kernels.operands import Rows, SlotTables, Watermark

SEARCH_ELEMENTS = tl.constexpr(4096)


def choose_noise(rows: Rows, tables: SlotTables, watermark: Watermark | None, scratch: Scratch) -> None:
    common = (scratch.noise, rows.slots, rows.positions, tables.wholes, tables.wholes.stride(0))
    seed_row[(scratch.rows,)](*common)
    if watermark is None:
        return
    # The keys are run-time arguments: as constants they would be written to Triton's cache on disk.
    mark_row[(scratch.rows,)](
        *common, scratch.scales, tables.history, tables.history.stride(0),
        rows.drafts, rows.drafts.shape[1], rows.drafts.stride(0),
        *watermark.keys, watermark.second_key_below, min(watermark.history, tables.history.shape[1]),
        watermark.width, max(power_of_two(watermark.width), 4), watermark.pad, watermark.search_prompt,
    )  # fmt: skip


@triton.jit
def word(value: tl.tensor) -> tl.tensor:
    return tl.cast(value, tl.uint32)


@triton.jit
def token_words(noise: tl.tensor, first_token: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The random words of a tile of tokens, given a row of `Scratch.noise`."""
    block = (first_token // 4 + tl.arange(0, TILE // 4)).to(tl.uint32)
    a, b, c, d = tl.philox_impl(
        block, word(tl.load(noise)), word(tl.load(noise + 1)), word(tl.load(noise + 2)),
        word(tl.load(noise + 3)), word(tl.load(noise + 4)),
    )  # fmt: skip
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def gumbel(noise: tl.tensor, first_token: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    words = token_words(noise, first_token, TILE)
    if tl.load(noise + MARKED) != 0:
        exponential = -tl.log(watermark_uniform(words))
    else:
        exponential = seed_exponential(words)
    return -tl.log(exponential)


@triton.jit
def watermark_uniform(words: tl.tensor) -> tl.tensor:
    """n / (2**24 + 1) always rounds to the float32 just below n / 2**24, so float64 is not needed."""
    above = ((words >> 8) + 1).to(tl.float32) * 2.0**-24
    return (above.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)


@triton.jit
def seed_exponential(words: tl.tensor) -> tl.tensor:
    """-log1p(-v), to float32's precision at both ends of the range of v."""
    v = (words.to(tl.float32) + 0.5) * 2.0**-32
    small = v < 0.5
    rest = tl.where(small, 1 - v, tl.maximum(((~words).to(tl.float32) + 0.5) * 2.0**-32, 2.0**-24))
    exponential = -tl.log(rest)
    # The ratio undoes the rounding of 1 - v, which would distort the largest noise values.
    return tl.where(small, tl.where(rest == 1, v, exponential * (v / (1 - rest))), exponential)


@kernel(warps=1)
def seed_row(
    noise: tl.tensor, slots: tl.tensor, positions: tl.tensor, wholes: tl.tensor, WHOLES_STRIDE: tl.constexpr
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot == NONE:
        return
    wholes += slot * WHOLES_STRIDE
    low, high = tl.load(wholes + KEY_LOW), tl.load(wholes + KEY_HIGH)
    store_noise(noise + row * NOISE, (tl.load(positions + row), DRAW, 0, low, high, 0))


@triton.jit
def store_noise(noise: tl.tensor, columns: tl.tensor) -> None:
    for column in tl.static_range(NOISE):
        tl.store(noise + column, tl.cast(columns[column], tl.int32))


@triton.jit
def tokens_at(
    index: tl.tensor, wanted: tl.tensor, history: tl.tensor, committed: tl.tensor, drafts: tl.tensor
) -> tl.tensor:
    """Tokens of the history followed by the drafts, and -1 where not `wanted`."""
    drafted = tl.load(drafts + (index - committed), wanted & (index >= committed), -1)
    return tl.where(index < committed, tl.load(history + index, wanted & (index < committed), -1), drafted)


@kernel()
def mark_row(
    noise: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    wholes: tl.tensor,
    WHOLES_STRIDE: tl.constexpr,
    scales: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    drafts: tl.tensor,
    most_drafts: tl.tensor,
    drafts_stride: tl.tensor,
    first_key: tl.uint64,
    second_key: tl.uint64,
    second_key_below: tl.int64,
    reach: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_TILE: tl.constexpr,
    PAD: tl.constexpr,
    SEARCH_PROMPT: tl.constexpr,
) -> None:
    """Replace the seed's noise by the watermark's, if the row's context is fresh."""
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    if slot == NONE:
        return
    wholes += slot * WHOLES_STRIDE
    position = tl.load(positions + row)
    greedy = tl.load(scales + row * SCALES + DIVISOR) == 0
    if greedy | (tl.load(wholes + WATERMARKING) == 0) | (position < (0 if PAD else WIDTH)):
        return

    history += slot * history_stride
    drafts += row * drafts_stride
    reply_start = tl.load(wholes + PROMPT_LENGTH)
    end = reply_start + position
    committed = end
    for draft in range(most_drafts):
        committed -= (tl.load(drafts + draft) != NONE).to(tl.int32)
    lane = tl.arange(0, WIDTH_TILE)
    index = end - WIDTH + lane
    context = tokens_at(index, (lane < WIDTH) & (index >= reply_start), history, committed, drafts)

    origin = 0 if SEARCH_PROMPT else reply_start
    if is_repeated(context, origin, tl.maximum(end - reach, origin), end, history, committed, drafts, WIDTH):
        return
    seed_low, seed_high = word(tl.load(wholes + KEY_LOW)), word(tl.load(wholes + KEY_HIGH))
    route, _, _, _ = tl.philox_impl(word(0), word(position), word(ROUTE), word(0), seed_low, seed_high)
    key = tl.where(route.to(tl.int64) < second_key_below, second_key.to(tl.uint64), first_key.to(tl.uint64))
    low, high = word(key), word(key >> 32)
    a, b, c, d = context_state(tl.where(lane < WIDTH, context, -1 - lane % 4), low, high, WIDTH)
    store_noise(noise + row * NOISE, (a, b, c, low ^ d, high ^ TOKEN_TAG, 1))


@triton.jit
def is_repeated(
    context: tl.tensor,
    origin: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    history: tl.tensor,
    committed: tl.tensor,
    drafts: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Whether a position from `begin` to before `end` had this context. Tokens before `origin` are -1."""
    POSITIONS: tl.constexpr = SEARCH_ELEMENTS // context.shape[0]
    lane = tl.arange(0, context.shape[0])[None, :]
    matches = 0
    for start in range(begin, end, POSITIONS):
        earlier = start + tl.arange(0, POSITIONS)
        index = earlier[:, None] - WIDTH + lane
        wanted = (earlier < end)[:, None] & (lane < WIDTH) & (index >= origin)
        differs = tokens_at(index, wanted, history, committed, drafts) != context[None, :]
        matches += tl.sum(((tl.sum(differs.to(tl.int32), axis=1) == 0) & (earlier < end)).to(tl.int32))
    return matches > 0


@triton.jit
def context_state(
    context: tl.tensor, low: tl.tensor, high: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Absorb the context, four tokens at a time."""
    a, b, c, d = word(CONTEXT_TAG), word(WIDTH), word(0), word(0)
    for offset in range(0, WIDTH, 4):
        a ^= element(context, offset)
        b ^= element(context, offset + 1)
        c ^= element(context, offset + 2)
        d ^= element(context, offset + 3)
        a, b, c, d = tl.philox_impl(a, b, c, d, low ^ word(offset), high)
    return a, b, c, d


@triton.jit
def element(vector: tl.tensor, index: tl.tensor) -> tl.tensor:
    return word(tl.sum(tl.where(tl.arange(0, vector.shape[0]) == index, vector, 0)))
