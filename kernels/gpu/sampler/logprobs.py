"""Logprobs, raw or processed: each tile is summarised, then each row's summaries are merged."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import INFINITY, NONE, TOP_LOGPROBS
from sameseed.kernels.gpu.launch import kernel, power_of_two, tiles_in
from sameseed.kernels.gpu.sampler.scratch import (
    BEST,
    DIVISOR,
    LIMIT,
    NO_ENTRY,
    SCALES,
    Scratch,
    depth_of,
    entry,
    tile_for,
    token_of,
)
from sameseed.kernels.operands import Rows, Samples

LOWEST = tl.constexpr(-3e38)  # the peak of a tile that holds only -inf, which must not compute inf - inf


def report_logprobs(logits: Tensor, rows: Rows, vocabulary: int, scratch: Scratch, out: Samples) -> None:
    count, width = logits.shape
    tile = tile_for(width)
    tiles = tiles_in(width, tile)
    peaks, masses = logits.new_empty(2, count, tiles)
    likelier = logits.new_empty(count, tiles, dtype=torch.int32)
    leaders = logits.new_empty(count, tiles, TOP_LOGPROBS.value, dtype=torch.int64)
    sources = (
        logits,
        scratch.scores,
        scratch.scales,
        rows.processed,
        logits.stride(0),
        scratch.scores.stride(0),
    )
    common = (*sources, rows.slots, rows.logprobs, out.tokens, peaks, masses, likelier, leaders)
    summarise_tile[count, tiles](*common, width, vocabulary, tile)
    merge_row[(count,)](
        *common, out.logprobs, out.ranks, out.top_tokens, out.top_logprobs,
        out.top_tokens.stride(0), out.top_logprobs.stride(0), vocabulary,
        tiles, power_of_two(tiles), power_of_two(tiles * TOP_LOGPROBS.value),
    )  # fmt: skip


@triton.jit
def drawn_from(
    scores: tl.tensor, scales: tl.tensor, token: tl.tensor, chosen: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Minus the depth of each token that could have been drawn, and -inf for the rest."""
    value = tl.where(token == chosen, 0, -INFINITY).to(tl.float32)
    divisor = tl.load(scales + DIVISOR)
    if divisor != 0:
        depth = depth_of(
            tl.load(scores + token, token < VOCABULARY, -INFINITY), tl.load(scales + BEST), divisor
        )
        value = tl.where(depth <= tl.load(scales + LIMIT), -depth, -INFINITY)
    return value


# `scores` is not steady: its alignment could change the order in which a tile of raw logits is summed.
@kernel(steady=("logits",), warps=8)
def summarise_tile(
    logits: tl.tensor,
    scores: tl.tensor,
    scales: tl.tensor,
    processed: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    SCORES_STRIDE: tl.constexpr,
    slots: tl.tensor,
    wishes: tl.tensor,
    tokens: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    leaders: tl.tensor,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    alternatives, chosen = tl.load(wishes + row), tl.load(tokens + row)
    if (tl.load(slots + row) == NONE) | (alternatives == NONE) | (chosen < 0):
        return
    logits += row * LOGITS_STRIDE
    scores += row * SCORES_STRIDE
    scales += row * SCALES
    token = tile * TILE + tl.arange(0, TILE)
    if tl.load(processed + row) != 0:
        value = drawn_from(scores, scales, token, chosen, VOCABULARY)
        own = drawn_from(scores, scales, chosen, chosen, VOCABULARY)
    else:
        value, own = tl.load(logits + token, token < WIDTH, -INFINITY), tl.load(logits + chosen)
    real = token < VOCABULARY  # the model's padding rows hold mass, but are not tokens
    summary = row * tl.num_programs(1) + tile
    peak = tl.maximum(tl.max(value), LOWEST)
    tl.store(peaks + summary, peak)
    tl.store(masses + summary, tl.sum(tl.exp(value - peak)))
    tl.store(likelier + summary, tl.sum((real & (value > own)).to(tl.int32)))

    entries = tl.where(real & (value > -INFINITY), entry(value, token), NO_ENTRY)
    for place in range(alternatives):
        leader = tl.max(entries)
        tl.store(leaders + summary * TOP_LOGPROBS + place, leader)
        entries = tl.where(entries == leader, NO_ENTRY, entries)


@kernel()
def merge_row(
    logits: tl.tensor,
    scores: tl.tensor,
    scales: tl.tensor,
    processed: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    SCORES_STRIDE: tl.constexpr,
    slots: tl.tensor,
    wishes: tl.tensor,
    tokens: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    leaders: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_tokens: tl.tensor,
    top_logprobs: tl.tensor,
    top_tokens_stride: tl.tensor,
    top_logprobs_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILES: tl.constexpr,
    SUMMARIES_TILE: tl.constexpr,
    LEADERS_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    alternatives, chosen = tl.load(wishes + row), tl.load(tokens + row)
    if (tl.load(slots + row) == NONE) | (alternatives == NONE) | (chosen < 0):
        return
    logits += row * LOGITS_STRIDE
    scores += row * SCORES_STRIDE
    scales += row * SCALES
    tile = tl.arange(0, SUMMARIES_TILE)
    summary, inside = row * TILES + tile, tile < TILES
    peak = tl.load(peaks + summary, inside, LOWEST)
    best = tl.max(peak)
    log_mass = tl.log(tl.sum(tl.load(masses + summary, inside, 0) * tl.exp(peak - best)))
    own, is_processed = tl.load(logits + chosen), tl.load(processed + row) != 0
    if is_processed:
        own = drawn_from(scores, scales, chosen, chosen, VOCABULARY)
    tl.store(logprobs + row, own - best - log_mass)
    tl.store(ranks + row, 1 + tl.sum(tl.load(likelier + summary, inside, 0)))

    index = tl.arange(0, LEADERS_TILE)
    written = (index < TILES * TOP_LOGPROBS) & (index % TOP_LOGPROBS < alternatives)
    entries = tl.load(leaders + row * (TILES * TOP_LOGPROBS) + index, written, NO_ENTRY)
    for place in range(tl.minimum(alternatives, VOCABULARY)):
        leader = tl.max(entries)
        token = tl.where(leader == NO_ENTRY, NONE, token_of(leader))
        tl.store(top_tokens + row * top_tokens_stride + place, token)
        if token != NONE:
            value = tl.load(logits + token)
            if is_processed:
                value = drawn_from(scores, scales, token, chosen, VOCABULARY)
            tl.store(top_logprobs + row * top_logprobs_stride + place, value - best - log_mass)
        entries = tl.where(entries == leader, NO_ENTRY, entries)
