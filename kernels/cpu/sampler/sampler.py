"""The fused sampler. One thread handles a whole row, so its sums have one order whatever the batch."""

import math
from typing import Annotated, Any, NamedTuple

from numba import float32

from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers, IntegerTable
from sameseed.kernels.cpu.jit.memory import load, load_first, store
from sameseed.kernels.cpu.jit.vectors import (
    LANES,
    at_least,
    at_most,
    convert,
    from_bits,
    full,
    greatest,
    inline,
    lane_numbers,
    to_bits,
    total,
    where,
)
from sameseed.kernels.cpu.sampler.draw import CHUNK, draw, drop_unreachable, top_k_floor
from sameseed.kernels.cpu.sampler.logprobs import find_top, log_total, rank
from sameseed.kernels.cpu.sampler.noise import WatermarkFields, source_of
from sameseed.kernels.operands import LOGIT_LIMIT, NO_TOKEN_LEFT, NONE, NOT_FINITE, Real, Whole


def scratch_floats(vocabulary: int) -> int:
    return 2 * (vocabulary + CHUNK)


class RowsFields:
    slots: Integers
    positions: Integers
    drafts: IntegerTable
    forced: Integers
    logprobs: Integers
    processed: Integers
    ban_starts: Integers
    bans: Integers


class TablesFields:
    reals: FloatTable
    wholes: IntegerTable
    history: IntegerTable
    counts: IntegerTable
    in_prompt: IntegerTable
    biases: FloatTable


class SamplesFields:
    tokens: Integers
    marked: Integers
    logprobs: Floats
    ranks: Integers
    top_tokens: IntegerTable
    top_logprobs: FloatTable


class Commit(NamedTuple):
    slots: Integers
    indexes: Integers
    tokens: Integers
    tables: Annotated[Any, TablesFields]


def commit(a: Commit, first: int, last: int, _: Floats) -> None:
    """One thread takes every entry, since several entries may raise the same token's count."""
    for entry in range(first, last):
        slot, token = a.slots[entry], a.tokens[entry]
        if slot != NONE:
            a.tables.history[slot][a.indexes[entry]] = token
            a.tables.counts[slot][token] += 1


class Sample(NamedTuple):
    logits: FloatTable
    rows: Annotated[Any, RowsFields]
    tables: Annotated[Any, TablesFields]
    watermark: Annotated[Any, WatermarkFields]
    out: Annotated[Any, SamplesFields]


def sample(a: Sample, first: int, last: int, scratch: Floats) -> None:
    for row in range(first, last):
        if a.rows.slots[row] != NONE:
            token, marked = _choose(a, row, scratch)
            a.out.tokens[row], a.out.marked[row] = token, marked
            if a.rows.logprobs[row] != NONE and token >= 0:
                _report(a, row, token, scratch)


@inline
def _choose(a: Sample, row: int, scores: Any) -> tuple[int, bool]:
    """After a draw, a row with processed logprobs has in `scores` those that it was drawn from."""
    slot, vocabulary = a.rows.slots[row], a.tables.counts.width
    reals, wholes, drafts = a.tables.reals[slot], a.tables.wholes[slot], a.rows.drafts[row]
    depth = 0
    while depth < a.rows.drafts.width and drafts[depth] != NONE:
        depth += 1

    best = _adjust(a, row, depth, scores)
    if math.isnan(best):
        return NOT_FINITE, False
    if a.rows.forced[row] != NONE:
        return a.rows.forced[row] + 0, False
    if best == -math.inf:
        return NO_TOKEN_LEFT, False
    temperature = reals[Real.TEMPERATURE.value]
    if temperature == 0:
        return _first_equal(scores, best), False

    size = -(-vocabulary // CHUNK) * CHUNK
    for i in range(0, size, LANES):
        store(
            scores + i,
            (load(scores + i) - best) / temperature if i < vocabulary else full(-math.inf, float32),
        )
    top_k = wholes[Whole.TOP_K.value]
    floor = top_k_floor(scores, size, top_k) if 0 < top_k < vocabulary else float32(-math.inf)
    source = source_of(wholes, a.rows.positions[row], a.tables.history[slot], drafts, depth, a.watermark)
    top_p, min_score = reals[Real.TOP_P.value], reals[Real.LOG_MIN_P.value]
    token = draw(scores, scores + size, size, floor, top_p, min_score, source)
    if a.rows.processed[row]:
        drop_unreachable(scores, scores + size, size, max(floor, min_score), top_p)
    return token, source.marked


@inline
def _adjust(a: Sample, row: int, depth: int, scores: Any) -> Any:
    """Apply bias, penalties and bans in one pass. Return the best score, or NaN if a logit is not finite."""
    slot, vocabulary, ban_start = a.rows.slots[row], a.tables.counts.width, a.rows.ban_starts[row]
    reals, bias_row = a.tables.reals[slot], a.tables.wholes[slot][Whole.BIAS_ROW.value]
    logits, bias, bans = a.logits[row], a.tables.biases[bias_row], a.rows.bans + ban_start
    counts, in_prompt, drafts = a.tables.counts[slot], a.tables.in_prompt[slot], a.rows.drafts[row]
    penalties = reals[Real.REPETITION.value], reals[Real.FREQUENCY.value], reals[Real.PRESENCE.value]
    penalised = penalties[0] != 1 or penalties[1] != 0 or penalties[2] != 0

    best, poison = full(-math.inf, float32), full(0, float32)
    for i in range(0, vocabulary, LANES):
        left = vocabulary - i
        score = load_first(logits + i, left)
        poison = poison + score * 0  # becomes NaN, and stays so, at the first NaN or infinity
        if bias_row != NONE:
            score = score + load_first(bias + i, left)
        banned = (score == -math.inf) | (lane_numbers() >= left)
        if ban_start != NONE:
            banned = banned | from_bits(_bits(bans, i))
        if penalised:
            count = load_first(counts + i, left)
            for draft in range(depth):
                count = where(lane_numbers() == drafts[draft] - i, count + 1, count)
            repeated = to_bits(count > 0) | _bits(in_prompt, i)
            if repeated:
                score = _penalise(score, count, from_bits(repeated), *penalties)
        score = where(banned, -math.inf, at_most(at_least(score, -LOGIT_LIMIT), LOGIT_LIMIT))
        store(scores + i, score)
        best = at_least(best, score)
    return greatest(best) + total(poison)


@inline
def _bits(mask: Any, token: int) -> Any:
    return mask[token >> 5] >> (token & 31) & 0xFFFF


@inline
def _penalise(score: Any, count: Any, repeated: Any, repetition: Any, frequency: Any, presence: Any) -> Any:
    score = where(repeated, where(score < 0, score * repetition, score / repetition), score)
    return where(count > 0, score - convert(count, float32) * frequency - presence, score)


@inline
def _first_equal(scores: Any, value: Any) -> int:
    token = 0
    while not to_bits(load(scores + token) == value):
        token += LANES
    while scores[token] != value:
        token += 1
    return token


@inline
def _report(a: Sample, row: int, token: int, scores: Any) -> None:
    values, width, vocabulary = a.logits[row], a.logits.width, a.tables.counts.width
    if a.rows.processed[row]:
        values, width = scores, vocabulary
        if a.rows.forced[row] != NONE or a.tables.reals[a.rows.slots[row]][Real.TEMPERATURE.value] == 0:
            for i in range(0, vocabulary, LANES):
                store(scores + i, full(-math.inf, float32))
            scores[token] = 0
    normalizer = log_total(values, width)
    a.out.logprobs[row] = values[token] - normalizer
    a.out.ranks[row] = rank(values, vocabulary, token)
    count = min(a.rows.logprobs[row], vocabulary)
    if count:
        top = a.out.top_tokens[row]
        found = find_top(values, vocabulary, count, top)
        for place in range(found):
            a.out.top_logprobs[row][place] = values[top[place]] - normalizer
        for place in range(found, count):
            top[place] = NONE
