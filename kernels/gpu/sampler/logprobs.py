"""Logprobs from the raw logits: each tile is summarised, then each row's summaries are merged."""

import torch
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import INFINITY, NONE, TOP_LOGPROBS
from sameseed.kernels.gpu.launch import kernel, power_of_two, tiles_in
from sameseed.kernels.gpu.sampler.scratch import NO_ENTRY, entry, tile_for, token_of
from sameseed.kernels.operands import Rows, Samples

LOWEST = tl.constexpr(-3e38)  # the peak of a tile that holds only -inf, which must not compute inf - inf


def report_logprobs(logits: Tensor, rows: Rows, vocabulary: int, out: Samples) -> None:
    count, width = logits.shape
    tile = tile_for(width)
    tiles = tiles_in(width, tile)
    peaks, masses = logits.new_empty(2, count, tiles)
    likelier = logits.new_empty(count, tiles, dtype=torch.int32)
    leaders = logits.new_empty(count, tiles, TOP_LOGPROBS.value, dtype=torch.int64)
    common = (logits, rows.slots, rows.logprobs, out.tokens, peaks, masses, likelier, leaders)
    summarise_tile[count, tiles](*common, logits.stride(0), width, vocabulary, tile)
    merge_row[(count,)](
        *common, out.logprobs, out.ranks, out.top_tokens, out.top_logprobs,
        out.top_tokens.stride(0), out.top_logprobs.stride(0), logits.stride(0), vocabulary,
        tiles, power_of_two(tiles), power_of_two(tiles * TOP_LOGPROBS.value),
    )  # fmt: skip


@kernel(steady=("logits",), warps=8)
def summarise_tile(
    logits: tl.tensor,
    slots: tl.tensor,
    wishes: tl.tensor,
    tokens: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    leaders: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    alternatives, chosen = tl.load(wishes + row), tl.load(tokens + row)
    if (tl.load(slots + row) == NONE) | (alternatives == NONE) | (chosen < 0):
        return
    logits += row * LOGITS_STRIDE
    token = tile * TILE + tl.arange(0, TILE)
    value = tl.load(logits + token, token < WIDTH, -INFINITY)
    real = token < VOCABULARY  # the model's padding rows hold mass, but are not tokens
    summary = row * tl.num_programs(1) + tile
    peak = tl.maximum(tl.max(value), LOWEST)
    tl.store(peaks + summary, peak)
    tl.store(masses + summary, tl.sum(tl.exp(value - peak)))
    tl.store(likelier + summary, tl.sum((real & (value > tl.load(logits + chosen))).to(tl.int32)))

    entries = tl.where(real, entry(value, token), NO_ENTRY)
    for place in range(alternatives):
        leader = tl.max(entries)
        tl.store(leaders + summary * TOP_LOGPROBS + place, leader)
        entries = tl.where(entries == leader, NO_ENTRY, entries)


@kernel()
def merge_row(
    logits: tl.tensor,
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
    LOGITS_STRIDE: tl.constexpr,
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
    tile = tl.arange(0, SUMMARIES_TILE)
    summary, inside = row * TILES + tile, tile < TILES
    peak = tl.load(peaks + summary, inside, LOWEST)
    best = tl.max(peak)
    log_mass = tl.log(tl.sum(tl.load(masses + summary, inside, 0) * tl.exp(peak - best)))
    tl.store(logprobs + row, tl.load(logits + chosen) - best - log_mass)
    tl.store(ranks + row, 1 + tl.sum(tl.load(likelier + summary, inside, 0)))

    index = tl.arange(0, LEADERS_TILE)
    written = (index < TILES * TOP_LOGPROBS) & (index % TOP_LOGPROBS < alternatives)
    entries = tl.load(leaders + row * (TILES * TOP_LOGPROBS) + index, written, NO_ENTRY)
    for place in range(tl.minimum(alternatives, VOCABULARY)):
        leader = tl.max(entries)
        token = token_of(leader)
        tl.store(top_tokens + row * top_tokens_stride + place, token)
        tl.store(top_logprobs + row * top_logprobs_stride + place, tl.load(logits + token) - best - log_mass)
        entries = tl.where(entries == leader, NO_ENTRY, entries)
