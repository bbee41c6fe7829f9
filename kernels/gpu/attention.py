"""Paged attention, in which prefill and decode run the same machine code.

Keys are dealt by absolute position into `PARTS` parts, a run of `RUN_KEYS` at a time. `attend_parts` takes
each part's softmax by itself, in key order, and `fold_parts` then joins the parts in order. A small batch
gives each part a program and a large one lets a program take several, which changes no sum.

A query shares its tile with later ones, and so passes over keys that it cannot see. That is exact: they
leave its maximum alone, so its sums are multiplied by one and raised by zero.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import INFINITY, NONE, PAGE_TOKENS
from sameseed.kernels.gpu.launch import Card, await_inputs, kernel, power_of_two, tiles_in
from sameseed.kernels.gpu.pointwise import capped
from sameseed.kernels.gpu.segments import segment_of, tiles_in_segments
from sameseed.kernels.operands import Attention, Batch, KVCache

PARTS = tl.constexpr(8)
RUN_KEYS = tl.constexpr(512)

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST_SCORE = tl.constexpr(-1e30)  # finite, so that a row which has seen no key computes no inf - inf
NO_WINDOW = 1 << 30
STAGES = 5  # page numbers are fetched four key tiles ahead, and their keys and values two
WIDE_HEAD_BYTES, WIDE_HEAD_STAGES = 2048, 3  # two tiles of these would not fit a small card's shared memory
PROGRAMS_PER_PROCESSOR = 16  # enough that sequences of unequal length even out


def attend(qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache, out: Tensor, card: Card) -> None:
    tokens, sequences = len(qkv), len(batch.token_starts) - 1
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    size_tile, window = max(power_of_two(size), 16), min(attention.window or NO_WINDOW, NO_WINDOW)
    rows, keys = tile_for(qkv.dtype, size_tile)
    means = qkv.new_empty(tokens, heads, PARTS.value, size)
    log_masses = qkv.new_empty(tokens, heads, PARTS.value, dtype=torch.float32)

    tiles = tiles_in_segments(tokens * (heads // kv_heads), sequences, rows)
    sharers = min(tiles_in(PROGRAMS_PER_PROCESSOR * card.processors, tiles * kv_heads), PARTS.value)
    attend_parts[tiles, kv_heads, sharers](
        qkv, cache.keys, cache.values, means, log_masses,
        batch.positions, batch.token_starts, batch.page_starts, batch.pages, sequences,
        float(attention.scale), float(attention.soft_cap) or None, window,
        kv_heads, heads // kv_heads, size, size_tile, qkv.stride(0), rows, keys,
        num_stages=STAGES if size_tile * qkv.element_size() < WIDE_HEAD_BYTES else WIDE_HEAD_STAGES,
    )  # fmt: skip
    heads_tile = min(power_of_two(attention.unsharded[0] if attention.unsharded else heads), 8)
    fold_parts[tokens, tiles_in(heads, heads_tile)](
        means, log_masses, attention.sinks, out, batch.positions, batch.token_starts, sequences, window,
        heads, heads_tile, size, size_tile, out.stride(0), keys,
    )  # fmt: skip


def tile_for(dtype: torch.dtype, size_tile: int) -> tuple[int, int]:
    """Query rows and keys. They fix the order of the sums, so nothing of the step or the card may enter."""
    rows, key_elements = (16, 2048) if dtype == torch.float32 else (64, 4096)
    if size_tile > 256:  # with few rows the warps divide the head, whose sums would not fit one's registers
        rows = 16
    return rows, min(max(key_elements // size_tile, 16), 64)


@triton.jit
def part_span(
    part: tl.tensor, first: tl.tensor, last: tl.tensor, window: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The key tiles of a part, numbered within it, that the queries from `first` to `last` can see."""
    RUN: tl.constexpr = RUN_KEYS // KEYS
    ROUND: tl.constexpr = PARTS * RUN
    begin, end = tl.maximum(first - window + 1, 0) // KEYS, last // KEYS + 1
    return (
        begin // ROUND * RUN + tl.minimum(tl.maximum(begin % ROUND - part * RUN, 0), RUN),
        end // ROUND * RUN + tl.minimum(tl.maximum(end % ROUND - part * RUN, 0), RUN),
    )


@kernel(steady=("qkv", "keys", "values", "means", "log_masses"), early=True)
def attend_parts(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    means: tl.tensor,
    log_masses: tl.tensor,
    positions: tl.tensor,
    token_starts: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A row is one query head of one token; the `GROUP` heads that share a key head are adjacent."""
    await_inputs()
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    sequence, start, rows, first_row = segment_of(tile, token_starts, sequences, ROWS, GROUP)
    if first_row >= rows:
        return
    offset = tl.load(positions + start)
    first, last = offset + first_row // GROUP, offset + (tl.minimum(first_row + ROWS, rows) - 1) // GROUP
    pages += tl.load(page_starts + sequence)
    keys += kv_head * PAGE_TOKENS * SIZE
    values += kv_head * PAGE_TOKENS * SIZE

    row, lane = first_row + tl.arange(0, ROWS), tl.arange(0, SIZE_TILE)[None, :]
    token, head = (start + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    inside = (row < rows)[:, None] & (lane < SIZE)
    queries = tl.load(qkv + (token * QKV_STRIDE + head * SIZE)[:, None] + lane, inside, 0)

    for part in range(tl.program_id(2), PARTS, tl.num_programs(2)):
        begin, end = part_span(part, first, last, window, KEYS)
        if begin < end:
            mean, log_mass = attend_part(
                queries, offset + row // GROUP, last, keys, values, pages, part, begin, end,
                scale, cap, window, KV_HEADS, SIZE, KEYS,
            )  # fmt: skip
            entry = (token * (KV_HEADS * GROUP) + head) * PARTS + part
            tl.store(means + entry[:, None] * SIZE + lane, mean, inside)
            tl.store(log_masses + entry, log_mass, row < rows)


@triton.jit
def attend_part(
    queries: tl.tensor,
    position: tl.tensor,
    last: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    part: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weighted mean of one part's values, and the base-2 logarithm of its weights' sum."""
    RUN: tl.constexpr = RUN_KEYS // KEYS
    lane = tl.arange(0, queries.shape[1])[None, :]
    in_page = (tl.arange(0, KEYS) % PAGE_TOKENS * SIZE)[:, None] + lane
    best = tl.full(position.shape, LOWEST_SCORE, tl.float32)
    mass = tl.full(position.shape, 0, tl.float32)
    total = tl.full(queries.shape, 0, tl.float32)
    for index in range(begin, end):
        foreign_runs = index // RUN * (PARTS - 1) + part
        key = foreign_runs * RUN_KEYS + index * KEYS + tl.arange(0, KEYS)
        page = tl.load(pages + key // PAGE_TOKENS, key <= last, NONE)
        cached = page.to(tl.int64)[:, None] * (KV_HEADS * PAGE_TOKENS * SIZE) + in_page
        written = (page != NONE)[:, None] & (lane < SIZE)  # the rest may be NaN, which a zero weight keeps

        scores = tl.dot(queries, tl.trans(tl.load(keys + cached, written, 0)), input_precision="ieee")
        scores = scores * (scale * LOG2_E) if cap is None else capped(scores * scale, cap) * LOG2_E
        age = (position[:, None] - key[None, :]).to(tl.uint32)  # a later key wraps to a huge age
        scores = tl.where(age < window.to(tl.uint32), scores, -INFINITY)

        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, mass = new_best, mass * decay + tl.sum(weights, axis=1)
        value = tl.load(values + cached, written, 0)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
    return total / mass[:, None], best + tl.log2(mass)


@kernel(steady=("means", "log_masses", "out"), early=True)
def fold_parts(
    means: tl.tensor,
    log_masses: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    token_starts: tl.tensor,
    sequences: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    if token >= tl.load(token_starts + sequences):
        return
    position = tl.load(positions + token)
    head = (tl.program_id(1) * HEADS_TILE + tl.arange(0, HEADS_TILE))[:, None, None]
    part, lane = tl.arange(0, PARTS)[None, :, None], tl.arange(0, SIZE_TILE)[None, None, :]
    begin, end = part_span(part, position, position, window, KEYS)
    seen = (begin < end) & (head < HEADS)  # other parts were not written, or not for this token

    entry = (token * HEADS + head) * PARTS + part
    log_mass = tl.load(log_masses + entry, seen, LOWEST_SCORE)
    top = tl.max(log_mass, axis=1, keep_dims=True)
    weights = tl.exp2(log_mass - top)
    mean = tl.load(means + entry * SIZE + lane, seen & (lane < SIZE), 0).to(tl.float32)
    total, mass = tl.sum(weights * mean, axis=1, keep_dims=True), tl.sum(weights, axis=1, keep_dims=True)
    if sinks is not None:  # an overflow makes the result zero, as it should be
        mass += tl.exp2(tl.load(sinks + head, head < HEADS, 0) * LOG2_E - top)
    tl.store(out + token * OUT_STRIDE + head * SIZE + lane, total / mass, (head < HEADS) & (lane < SIZE))
