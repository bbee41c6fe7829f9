"""Paged attention, as two small matmuls around a running softmax.

A page holds each head's keys as [dimension, token], so that one vector scores 16 keys, and its values
as [16 dimensions at a time, token, dimension]. Keys are taken in blocks that start at fixed positions,
and a key that a query cannot see adds exactly nothing. So a query gets the same bits in any batch.
"""

import math
from typing import Annotated, Any, NamedTuple

from numba import float32

from sameseed.kernels.cpu.elementary import capped, exp
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers, Weights
from sameseed.kernels.cpu.jit.memory import (
    load,
    load_first,
    prefetch,
    present,
    store,
    store_first,
    widen,
)
from sameseed.kernels.cpu.jit.vectors import (
    LANES,
    at_least,
    fma,
    full,
    greatest,
    inline,
    lane,
    lane_numbers,
    total,
    where,
)
from sameseed.kernels.cpu.tiles import TILE_ROWS, add_product, any_height, fits_twice, next_height
from sameseed.kernels.operands import MAX_HEAD_SIZE, PAGE_TOKENS

assert PAGE_TOKENS == LANES

KEY_BLOCK = 256  # changing it changes the order of sums, and so the replies
_NO_SCORE = -3e38  # finite, so that subtracting it from itself gives 0

# Scratch memory holds one tile's scores, then each query's state at these offsets.
_SCORES = TILE_ROWS * KEY_BLOCK
_BEST = 0  # the highest score so far
_FADE = 1  # the factor that rescales earlier weights after the highest score has risen
_WEIGHTS = LANES  # the sum of the softmax weights, one partial sum in each lane
_QUERY = _WEIGHTS + LANES
_SUMS = _QUERY + MAX_HEAD_SIZE  # the sum of the weighted values
_STATE = _SUMS + MAX_HEAD_SIZE


def scratch_floats(queries: int) -> int:
    return _SCORES + queries * _STATE


class AttentionFields:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int
    soft_cap: float
    sinks: Floats


class BatchFields:
    positions: Integers
    token_starts: Integers
    page_starts: Integers
    pages: Integers


@inline
def of_head(cache: Any, page: int, head: int) -> Any:
    return cache[page] + head * cache.inner_stride


class Attend(NamedTuple):
    qkv: FloatTable
    attention: Annotated[Any, AttentionFields]
    batch: Annotated[Any, BatchFields]
    keys: Weights
    values: Weights
    out: FloatTable
    sequences: int
    span: int  # a task is one key head for up to this many tokens of one sequence
    spans: int  # tasks for each key head; some have no tokens


def attend(a: Attend, first: int, last: int, scratch: Floats) -> None:
    size, group = a.attention.head_size, a.attention.heads // a.attention.kv_heads
    states = scratch + _SCORES
    for task in range(first, last):
        head, span = divmod(task, a.spans)
        sequence, token, tokens = _locate(a, span)
        if tokens <= 0:
            continue
        for query in range(tokens * group):
            x = a.qkv[token + query // group] + (head * group + query % group) * size
            _begin(states + query * _STATE, x, size, a.attention.scale)
            if present(a.attention.sinks):
                _add_sink(states + query * _STATE, a.attention.sinks[head * group + query % group])
        pages = a.batch.pages + a.batch.page_starts[sequence]
        _walk(a, pages, head, a.batch.positions[token], tokens * group, group, scratch)
        for query in range(tokens * group):
            out = a.out[token + query // group] + (head * group + query % group) * size
            _end(states + query * _STATE, out, size)


@inline
def _locate(a: Attend, span: int) -> tuple[int, int, int]:
    """A span's sequence, first token and token count. Sequence s has the spans from start // span + s."""
    starts, low, high = a.batch.token_starts, 0, a.sequences
    while high - low > 1:
        middle = (low + high) // 2
        if starts[middle] // a.span + middle <= span:
            low = middle
        else:
            high = middle
    token = starts[low] + (span - starts[low] // a.span - low) * a.span
    return low, token, min(a.span, starts[low + 1] - token)


@inline
def _begin(state: Any, query: Any, size: int, scale: float) -> None:
    state[_BEST] = _NO_SCORE
    store(state + _WEIGHTS, full(0, float32))
    for i in range(0, size, LANES):
        store(state + (_QUERY + i), load_first(query + i, size - i) * scale)
        store(state + (_SUMS + i), full(0, float32))


@inline
def _add_sink(state: Any, score: float) -> None:
    """As if the first key had this score, and a value of zero."""
    state[_BEST], state[_WEIGHTS] = score, 1


@inline
def _end(state: Any, out: Any, size: int) -> None:
    weight = total(load(state + _WEIGHTS))
    for i in range(0, size, LANES):
        store_first(out + i, load(state + (_SUMS + i)) / weight, size - i)


@inline
def _oldest_key(position: int, window: int) -> int:
    return max(0, position - window + 1) if window else 0


@inline
def _walk(a: Attend, pages: Any, head: int, position: int, queries: int, group: int, scratch: Any) -> None:
    window, size = a.attention.window, a.attention.head_size
    first_block = _oldest_key(position, window) // KEY_BLOCK * KEY_BLOCK
    for block in range(first_block, position + queries // group, KEY_BLOCK):
        scores = scratch + -block  # so that a key's position indexes it
        query = 0
        while query < queries:
            height = next_height(queries - query)
            states = scratch + (_SCORES + query * _STATE)
            start = max(block, _oldest_key(position + query // group, window)) // PAGE_TOKENS * PAGE_TOKENS
            end = min(block + KEY_BLOCK, position + (query + height - 1) // group + 1)
            if start < end:
                _score(height, states, a, pages, head, start, end, scores, query == 0)
                for row in range(height):
                    own = position + (query + row) // group
                    state, weights = states + row * _STATE, scores + row * KEY_BLOCK
                    _weigh(state, weights, start, end, _oldest_key(own, window), own, a.attention.soft_cap)
                _gather(height, states, size, a.values, pages, head, start, end, scores)
            query += height


@any_height
def _score(
    zeros: Any, states: Any, a: Attend, pages: Any, head: int, start: int, end: int, scores: Any, fetch: bool
) -> None:
    """With `fetch`, the pages are still in main memory, so values and the next keys are prefetched."""
    step, last = (2 if fits_twice(zeros) else 1) * PAGE_TOKENS, (end - 1) // PAGE_TOKENS
    for key in range(start, end, step):
        first, second = _two_pages(a.keys, pages, head, key, last)
        values, later_keys = (
            _two_pages(a.values, pages, head, key, last),
            _two_pages(a.keys, pages, head, key + step, last),
        )
        left, right = zeros, zeros
        for i in range(a.attention.head_size):
            if fetch:
                for side in range(step // PAGE_TOKENS):
                    prefetch(values[side] + i * LANES)
                    prefetch(later_keys[side] + i * LANES)
            left = add_product(left, states + (_QUERY + i), _STATE, widen(first + i * LANES))
            if fits_twice(zeros):
                right = add_product(right, states + (_QUERY + i), _STATE, widen(second + i * LANES))
        for row in range(len(zeros)):
            store(scores + (row * KEY_BLOCK + key), left[row])
            if fits_twice(zeros) and key + PAGE_TOKENS < end:
                store(scores + (row * KEY_BLOCK + key + PAGE_TOKENS), right[row])


@inline
def _two_pages(cache: Any, pages: Any, head: int, key: int, last: int) -> tuple[Any, Any]:
    """A key's page and the next. The `last` page stands in for any beyond it."""
    index = key // PAGE_TOKENS
    return of_head(cache, pages[min(index, last)], head), of_head(cache, pages[min(index + 1, last)], head)


@inline
def _weigh(state: Any, scores: Any, start: int, end: int, oldest: int, newest: int, soft_cap: float) -> None:
    """Turn a query's scores into weights, relative to its best score so far."""
    best = full(state[_BEST], float32)
    for key in range(start, end, LANES):
        score = capped(load(scores + key), soft_cap) if soft_cap else load(scores + key)
        if key < oldest or key + LANES > newest:
            positions = lane_numbers() + key
            score = where((positions >= oldest) & (positions <= newest), score, -math.inf)
        store(scores + key, score)
        best = at_least(best, score)
    new_best = greatest(best)
    weights = full(0, float32)
    for key in range(start, end, LANES):
        weight = exp(load(scores + key) - new_best)
        store(scores + key, weight)
        weights = weights + weight
    fade = exp(full(state[_BEST] - new_best, float32))
    store(state + _WEIGHTS, fma(load(state + _WEIGHTS), fade, weights))
    state[_BEST], state[_FADE] = new_best, lane(fade, 0)


@any_height
def _gather(
    zeros: Any, states: Any, size: int, values: Any, pages: Any, head: int, start: int, end: int, weights: Any
) -> None:
    for i in range(0, size, (2 if fits_twice(zeros) else 1) * LANES):
        left, right, beside = zeros, zeros, PAGE_TOKENS * LANES if i + LANES < size else 0
        for key in range(start, end, PAGE_TOKENS):
            panel = of_head(values, pages[key // PAGE_TOKENS], head) + i * PAGE_TOKENS
            # Not past `end`: the rest of the page is stale, and zero times NaN is NaN.
            for offset in range(min(PAGE_TOKENS, end - key)):
                column, at = weights + (key + offset), panel + offset * LANES
                left = add_product(left, column, KEY_BLOCK, widen(at))
                if fits_twice(zeros):
                    right = add_product(right, column, KEY_BLOCK, widen(at + beside))
        _add_faded(left, states, i)
        if fits_twice(zeros) and beside:
            _add_faded(right, states, i + LANES)


@inline
def _add_faded(tile: Any, states: Any, dimension: int) -> None:
    for row in range(len(tile)):
        state = states + row * _STATE
        sums = state + (_SUMS + dimension)
        store(sums, fma(load(sums), state[_FADE], tile[row]))
