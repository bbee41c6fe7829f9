"""From logits to scores: bias, penalties and bans."""

import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import (
    BIAS_ROW,
    FREQUENCY,
    INFINITY,
    LOGIT_LIMIT,
    NONE,
    PRESENCE,
    REPETITION,
)
from sameseed.kernels.gpu.launch import kernel
from sameseed.kernels.gpu.sampler.scratch import PEAKS, Scratch
from sameseed.kernels.operands import Rows, SlotTables


def score(logits: Tensor, rows: Rows, tables: SlotTables, scratch: Scratch) -> None:
    score_tile[scratch.rows, scratch.tiles](
        logits, scratch.scores, scratch.peaks,
        rows.slots, rows.ban_starts, rows.bans, rows.drafts, rows.drafts.shape[1], rows.drafts.stride(0),
        tables.reals, tables.wholes, tables.counts, tables.in_prompt, tables.biases,
        tables.reals.stride(0), tables.wholes.stride(0), tables.counts.stride(0), tables.in_prompt.stride(0),
        tables.biases.stride(0), logits.stride(0), tables.vocabulary, scratch.tile,
    )  # fmt: skip


@triton.jit
def flags_of(words: tl.tensor, word: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return (tl.load(words + word, word * 32 < VOCABULARY, 0) >> tl.arange(0, 32)[None, :] & 1) != 0


@kernel(steady=("logits", "scores", "peaks", "counts", "biases"), warps=8)
def score_tile(
    logits: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    slots: tl.tensor,
    ban_starts: tl.tensor,
    bans: tl.tensor,
    drafts: tl.tensor,
    most_drafts: tl.tensor,
    drafts_stride: tl.tensor,
    reals: tl.tensor,
    wholes: tl.tensor,
    counts: tl.tensor,
    in_prompt: tl.tensor,
    biases: tl.tensor,
    REALS_STRIDE: tl.constexpr,
    WHOLES_STRIDE: tl.constexpr,
    COUNTS_STRIDE: tl.constexpr,
    IN_PROMPT_STRIDE: tl.constexpr,
    BIASES_STRIDE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    if slot == NONE:
        return
    word = tile * (TILE // 32) + tl.arange(0, TILE // 32)[:, None]  # of the bitmasks
    token = word * 32 + tl.arange(0, 32)[None, :]
    inside = token < VOCABULARY
    value = tl.load(logits + row * LOGITS_STRIDE + token, inside, 0)
    finite = tl.abs(value) < INFINITY

    bias_row = tl.load(wholes + slot * WHOLES_STRIDE + BIAS_ROW).to(tl.int64)
    if bias_row != NONE:
        value += tl.load(biases + bias_row * BIASES_STRIDE + token, inside, 0)
    allowed = inside & (value != -INFINITY)
    ban_start = tl.load(ban_starts + row)
    if ban_start != NONE:
        allowed &= ~flags_of(bans + ban_start, word, VOCABULARY)

    reals += slot * REALS_STRIDE
    repetition = tl.load(reals + REPETITION)
    frequency, presence = tl.load(reals + FREQUENCY), tl.load(reals + PRESENCE)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        count = tl.load(counts + slot * COUNTS_STRIDE + token, inside, 0)
        for draft in range(most_drafts):
            count += (token == tl.load(drafts + row * drafts_stride + draft)).to(tl.int32)
        repeated = (count > 0) | flags_of(in_prompt + slot * IN_PROMPT_STRIDE, word, VOCABULARY)
        value = tl.where(
            repeated, tl.where(value < 0, value * repetition, tl.div_rn(value, repetition)), value
        )
        value = value - frequency * count.to(tl.float32) - tl.where(count > 0, presence, 0)

    value = tl.where(allowed, tl.minimum(tl.maximum(value, -LOGIT_LIMIT), LOGIT_LIMIT), -INFINITY)
    value = tl.where(finite, value, INFINITY)
    tl.store(scores + row * tl.num_programs(1) * TILE + token, value)
    # Likely tokens have nearby ids. Grouping by column separates them, so more of them become peaks.
    tl.store(peaks + (row * tl.num_programs(1) + tile) * PEAKS + tl.arange(0, PEAKS), tl.max(value, axis=0))
