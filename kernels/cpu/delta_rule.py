"""The gated delta rule, one token after another, so that no chunking can change a bit.

A head's memory is stored in panels of 16 value dimensions, as [key dimension, value dimension]. The panels
do not affect each other, so each takes all of a chunk's tokens while it sits in the L1 cache.
"""

import math
from typing import Annotated, Any, NamedTuple

from numba import float32

from sameseed.kernels.cpu.elementary import exp, sigmoid, silu, softplus
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers
from sameseed.kernels.cpu.jit.memory import load, load_first, prefetch, store, store_first
from sameseed.kernels.cpu.jit.vectors import LANES, fma, full, inline, total
from sameseed.kernels.operands import CONVOLUTION_TOKENS, NONE, UNIT_LENGTH_EPS

_RECENT = CONVOLUTION_TOKENS - 1


class RuleFields:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    channels: int
    alternating: bool
    taps: FloatTable
    decay_rates: Floats
    step_biases: Floats


class MovesFields:
    token_starts: Integers
    loads: Integers
    saves: Integers


class Advance(NamedTuple):
    """For `prepare`, and then `recur`."""

    x: FloatTable
    rule: Annotated[Any, RuleFields]
    moves: Annotated[Any, MovesFields]
    recent: FloatTable
    memory: FloatTable
    out: FloatTable


def scratch_floats(key_size: int, value_size: int) -> int:
    return max(key_size * LANES, _RECENT * (value_size + LANES), _RECENT * (key_size + LANES))


def prepare(a: Advance, first: int, last: int, scratch: Floats) -> None:
    """In place. Each sequence has a task for each query, key and value head, and a last one for the gates."""
    rule = a.rule
    keyed = 2 * rule.key_heads
    for task in range(first, last):
        sequence, head = divmod(task, keyed + rule.value_heads + 1)
        start, end = a.moves.token_starts[sequence], a.moves.token_starts[sequence + 1]
        if head == keyed + rule.value_heads:
            for token in range(start, end):
                _open_gates(a.x[token] + rule.channels, rule)
            continue
        size = rule.key_size if head < keyed else rule.value_size
        channel = min(head, keyed) * rule.key_size + max(head - keyed, 0) * rule.value_size
        _load_recent(a, a.moves.loads[sequence], channel, size, scratch)
        for token in range(start, end):
            _convolve(a, token, channel, size, scratch)
            if head < keyed:
                _set_length(a.x[token] + channel, size, 1 / math.sqrt(size) if head < rule.key_heads else 1.0)


@inline
def _open_gates(gates: Any, rule: RuleFields) -> None:
    """The logits become each head's beta, and the time steps each head's decay."""
    steps = gates + rule.value_heads
    for i in range(0, rule.value_heads, LANES):
        left = rule.value_heads - i
        store_first(gates + i, sigmoid(load_first(gates + i, left)), left)
        step = softplus(load_first(steps + i, left) + load_first(rule.step_biases + i, left))
        store_first(steps + i, exp(0 - step * load_first(rule.decay_rates + i, left)), left)


@inline
def _load_recent(a: Advance, cell: int, channel: int, size: int, recent: Any) -> None:
    for i in range(0, size, LANES):
        for age in range(_RECENT):
            saved = a.recent[cell] + (age * a.recent.inner_stride + channel + i)
            store(recent + (i * _RECENT + age * LANES), load_first(saved, 0 if cell == NONE else size - i))


@inline
def _convolve(a: Advance, token: int, channel: int, size: int, recent: Any) -> None:
    x, taps, cell = a.x[token] + channel, a.rule.taps, a.moves.saves[token]
    for i in range(0, size, LANES):
        left, own = size - i, recent + i * _RECENT
        span = load(own), load(own + LANES), load(own + 2 * LANES), load_first(x + i, left)
        sums = full(0, float32)
        for age in range(CONVOLUTION_TOKENS):
            sums = fma(span[age], load_first(taps[age] + (channel + i), left), sums)
        store_first(x + i, silu(sums), left)
        for age in range(_RECENT):
            store(own + age * LANES, span[age + 1])
            if cell != NONE:
                store_first(a.recent[cell] + (age * a.recent.inner_stride + channel + i), span[age + 1], left)


@inline
def _set_length(x: Any, size: int, length: float) -> None:
    squares = full(0, float32)
    for i in range(0, size, LANES):
        part = load_first(x + i, size - i)
        squares = fma(part, part, squares)
    factor = length / math.sqrt(total(squares) + UNIT_LENGTH_EPS)
    for i in range(0, size, LANES):
        store_first(x + i, load_first(x + i, size - i) * factor, size - i)


def recur(a: Advance, first: int, last: int, scratch: Floats) -> None:
    """Each task is one value head of one sequence."""
    rule, size = a.rule, a.rule.key_size
    for task in range(first, last):
        sequence, head = divmod(task, rule.value_heads)
        start, end = a.moves.token_starts[sequence], a.moves.token_starts[sequence + 1]
        key_head = head % rule.key_heads if rule.alternating else head * rule.key_heads // rule.value_heads
        for column in range(0, rule.value_size if start < end else 0, LANES):
            in_cell, left = head * a.memory.inner_stride + column * size, rule.value_size - column
            old = a.memory[a.moves.loads[sequence]] + in_cell
            if a.moves.loads[sequence] == NONE:
                old = _zeroed(scratch, size)
            for token in range(start, end):
                x, cell, own = a.x[token], a.moves.saves[token], head * rule.value_size + column
                query, key = x + key_head * size, x + (rule.key_heads + key_head) * size
                value = load_first(x + (2 * rule.key_heads * size + own), left)
                beta, decay = x[rule.channels + head], x[rule.channels + rule.value_heads + head]
                new = scratch if cell == NONE else a.memory[cell] + in_cell
                correction = (value - _recall(old, key, size) * decay) * beta
                for i in range(size):
                    if token == start:
                        prefetch(old + (size + i) * LANES)  # the next panel, which is in main memory
                    store(new + i * LANES, fma(load(old + i * LANES), decay, correction * key[i]))
                store_first(a.out[token] + own, _recall(new, query, size), left)
                old = new


@inline
def _zeroed(panel: Any, size: int) -> Any:
    for i in range(size):
        store(panel + i * LANES, full(0, float32))
    return panel


@inline
def _recall(panel: Any, key: Any, size: int) -> Any:
    """key @ panel, in four sums, since one would wait for the multiplier."""
    a = b = c = d = full(0, float32)
    for i in range(0, size - 3, 4):
        row = panel + i * LANES
        a, b = fma(load(row), key[i], a), fma(load(row + LANES), key[i + 1], b)
        c, d = fma(load(row + 2 * LANES), key[i + 2], c), fma(load(row + 3 * LANES), key[i + 3], d)
    for i in range(size - size % 4, size):
        a = fma(load(panel + i * LANES), key[i], a)
    return (a + b) + (c + d)
