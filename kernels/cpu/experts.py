"""Routing tokens to their experts, and adding up what the experts return."""

import math
from typing import Annotated, Any, NamedTuple

from numba import float32, int32

from sameseed.kernels.cpu.elementary import exp, sigmoid
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers, IntegerTable
from sameseed.kernels.cpu.jit.memory import load, load_first, pointer_to, present, store, store_first
from sameseed.kernels.cpu.jit.vectors import (
    LANES,
    at_least,
    fma,
    full,
    greatest,
    inline,
    lane_numbers,
    total,
    where,
)
from sameseed.kernels.operands import NONE

_LOWEST = -3e38  # stands for NaN too, and is above the -inf that marks an expert as taken


class RouterFields:
    renormalized: bool
    expert_scales: Floats


class RoutesFields:
    places: IntegerTable
    weights: FloatTable
    experts: Integers
    starts: Integers


class Dispatch(NamedTuple):
    """For `choose`, `group` and `spread`, which run in that order."""

    x: FloatTable
    logits: FloatTable
    router: Annotated[Any, RouterFields]
    tokens: Integers
    routes: Annotated[Any, RoutesFields]
    groups: int
    out: FloatTable


def choose(a: Dispatch, first: int, last: int, scratch: Floats) -> None:
    """Each task writes one token's weights, and its experts where its places will be."""
    count, chosen = a.logits.width, a.routes.places.width
    for token in range(first, min(last, a.tokens[0])):
        logits, experts, weights = a.logits[token], a.routes.places[token], a.routes.weights[token]
        for i in range(0, count, LANES):
            x = load_first(logits + i, count - i)
            store(scratch + i, where(lane_numbers() < count - i, where(x > _LOWEST, x, _LOWEST), -math.inf))
        for rank in range(chosen):
            experts[rank] = _take_best(scratch, count)
            weights[rank] = logits[experts[rank]]
        best = weights[0]
        mass = _mass(weights, chosen, best) if a.router.renormalized else _mass(logits, count, best)
        for i in range(0, chosen, LANES):
            store_first(weights + i, exp(load_first(weights + i, chosen - i) - best) / mass, chosen - i)
        if present(a.router.expert_scales):
            for rank in range(chosen):
                weights[rank] *= a.router.expert_scales[experts[rank]]


@inline
def _take_best(scores: Any, count: int) -> int:
    tops = load(scores)
    for i in range(LANES, count, LANES):
        tops = at_least(tops, load(scores + i))
    top, index = greatest(tops), 0
    while scores[index] != top:
        index += 1
    scores[index] = -math.inf
    return index


@inline
def _mass(logits: Any, count: int, best: float) -> Any:
    sums = full(0, float32)
    for i in range(0, count, LANES):
        sums = sums + where(lane_numbers() < count - i, exp(load_first(logits + i, count - i) - best), 0)
    return total(sums)


def group(a: Dispatch, _first: int, _last: int, scratch: Floats) -> None:
    """One task turns the experts into places, by a counting sort."""
    places, counts = a.routes.places, pointer_to(scratch, int32)
    for expert in range(a.logits.width):
        counts[expert] = 0
    for token in range(a.tokens[0]):
        for rank in range(places.width):
            counts[places[token][rank]] += 1

    next_places, used, rows = counts, 0, 0
    for expert in range(a.logits.width):
        if counts[expert]:
            a.routes.experts[used], a.routes.starts[used] = expert, rows
            next_places[expert], used, rows = rows, used + 1, rows + counts[expert]
    for unused in range(used, a.groups):
        a.routes.experts[unused], a.routes.starts[unused] = NONE, rows
    a.routes.starts[a.groups] = rows

    for token in range(places.rows):
        for rank in range(places.width):
            if token < a.tokens[0]:
                expert = places[token][rank]
                places[token][rank] = next_places[expert]
                next_places[expert] += 1
            else:
                places[token][rank] = NONE


def spread(a: Dispatch, first: int, last: int, _: Floats) -> None:
    width = a.x.width
    for token in range(first, min(last, a.tokens[0])):
        for rank in range(a.routes.places.width):
            x, copy = a.x[token], a.out[a.routes.places[token][rank]]
            for i in range(0, width, LANES):
                store_first(copy + i, load_first(x + i, width - i), width - i)


class Combine(NamedTuple):
    x: FloatTable
    routes: Annotated[Any, RoutesFields]
    out: FloatTable
    shared: FloatTable
    gate: FloatTable


def combine(a: Combine, first: int, last: int, _: Floats) -> None:
    width = a.out.width
    for token in range(first, last):
        places, weights = a.routes.places[token], a.routes.weights[token]
        if places[0] == NONE:
            continue
        gate = sigmoid(full(a.gate[token][0], float32)) if present(a.gate.data) else full(1, float32)
        for i in range(0, width, LANES):
            sums = full(0, float32)
            if present(a.shared.data):
                sums = load_first(a.shared[token] + i, width - i) * gate
            for rank in range(a.routes.places.width):
                sums = fma(load_first(a.x[places[rank]] + i, width - i), weights[rank], sums)
            store_first(a.out[token] + i, sums, width - i)
