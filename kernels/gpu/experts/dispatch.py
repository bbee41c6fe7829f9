"""Routing in three launches: each token chooses, each expert places its copies, and the rows are copied.

A group's rows are in the order of their tokens. Nothing is atomic, so even the places are reproducible.
"""

import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import INFINITY, NONE
from sameseed.kernels.gpu.launch import await_inputs, kernel, power_of_two
from sameseed.kernels.gpu.pointwise import grid, own_tile
from sameseed.kernels.operands import Router, Routes

COPIES_TILE = tl.constexpr(2048)


def dispatch(x: Tensor, logits: Tensor, router: Router, tokens: Tensor, routes: Routes, out: Tensor) -> None:
    places, (rows, experts), chosen = routes.places, logits.shape, routes.places.shape[1]
    choices, bounds = places.new_empty(rows, chosen), places.new_empty(experts, 2)
    choose_experts[(rows,)](
        logits, router.expert_scales, tokens, choices, routes.weights, places,
        router.renormalized, experts, power_of_two(experts), chosen, power_of_two(chosen),
        logits.stride(0), routes.weights.stride(0), places.stride(0),
    )  # fmt: skip
    place_copies[(experts,)](choices, tokens, places, bounds, chosen, places.stride(0))
    copy_rows[grid(x)](
        x, places, out, bounds, routes.experts, routes.starts, len(routes.experts),
        experts, power_of_two(experts), chosen, x.shape[1], x.stride(0), places.stride(0), out.stride(0),
    )  # fmt: skip


@kernel(warps=1, early=True)
def choose_experts(
    logits: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    RENORMALIZED: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_TILE: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHOSEN_TILE: tl.constexpr,
    LOGITS_STRIDE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    PLACES_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    token, rank, expert = tl.program_id(0), tl.arange(0, CHOSEN_TILE), tl.arange(0, EXPERTS_TILE)
    if token >= tl.load(tokens):
        tl.store(places + token * PLACES_STRIDE + rank, NONE, rank < CHOSEN)
        return
    free = expert < EXPERTS
    logit = tl.load(logits + token * LOGITS_STRIDE + expert, free, -INFINITY).to(tl.float32)
    logit = tl.where(logit == logit, logit, INFINITY)  # NaN is then chosen, and makes the weights NaN

    choice, chosen_logit = tl.full(rank.shape, 0, tl.int32), tl.full(rank.shape, -INFINITY, tl.float32)
    for turn in range(CHOSEN):
        best = tl.max(tl.where(free, logit, -INFINITY))
        winner = tl.min(tl.where(free & (logit == best), expert, EXPERTS))
        free &= expert != winner
        choice = tl.where(rank == turn, winner, choice)
        chosen_logit = tl.where(rank == turn, best, chosen_logit)

    top = tl.max(chosen_logit)
    weight = tl.exp(chosen_logit - top)
    weight /= tl.sum(weight if RENORMALIZED else tl.exp(logit - top))
    if scales is not None:
        weight *= tl.load(scales + choice)
    tl.store(choices + token * CHOSEN + rank, choice, rank < CHOSEN)
    tl.store(weights + token * WEIGHTS_STRIDE + rank, weight, rank < CHOSEN)


@kernel(early=True)
def place_copies(
    choices: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    bounds: tl.tensor,
    CHOSEN: tl.constexpr,
    PLACES_STRIDE: tl.constexpr,
) -> None:
    """An expert's copies follow those of all lower experts. `bounds` gets their first row and their end."""
    await_inputs()
    expert, copies = tl.program_id(0), tl.load(tokens) * CHOSEN
    row = 0
    for start in range(0, copies, COPIES_TILE):
        copy = start + tl.arange(0, COPIES_TILE)
        row += tl.sum((tl.load(choices + copy, copy < copies, expert) < expert).to(tl.int32))
    tl.store(bounds + 2 * expert, row)
    for start in range(0, copies, COPIES_TILE):
        copy = start + tl.arange(0, COPIES_TILE)
        own = tl.load(choices + copy, copy < copies, NONE) == expert
        place = row + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(places + copy // CHOSEN * PLACES_STRIDE + copy % CHOSEN, place, own)
        row += tl.sum(own.to(tl.int32))
    tl.store(bounds + 2 * expert + 1, row)


@kernel(steady=("x", "out"), early=True)
def copy_rows(
    x: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    experts: tl.tensor,
    starts: tl.tensor,
    groups: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_TILE: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PLACES_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    if tl.program_id(0) + tl.program_id(1) == 0:  # which saves a launch
        list_groups(bounds, experts, starts, groups, EXPERTS, EXPERTS_TILE)
    token, column = own_tile()
    places += token * PLACES_STRIDE
    if tl.load(places) == NONE:
        return
    value = tl.load(x + token * X_STRIDE + column, column < WIDTH)
    for rank in tl.static_range(CHOSEN):
        tl.store(out + tl.load(places + rank).to(tl.int64) * OUT_STRIDE + column, value, column < WIDTH)


@triton.jit
def list_groups(
    bounds: tl.tensor,
    experts: tl.tensor,
    starts: tl.tensor,
    groups: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERTS_TILE: tl.constexpr,
) -> None:
    expert = tl.arange(0, EXPERTS_TILE)
    start = tl.load(bounds + 2 * expert, expert < EXPERTS, 0)
    end = tl.load(bounds + 2 * expert + 1, expert < EXPERTS, 0)
    used = start < end
    used_so_far, in_use = tl.cumsum(used.to(tl.int32)), tl.sum(used.to(tl.int32))
    # The unused experts fill the groups that remain.
    group = tl.where(used, used_so_far - 1, in_use + expert - used_so_far)
    copies = tl.max(end)
    tl.store(experts + group, tl.where(used, expert, NONE), group < groups)
    tl.store(starts + group, tl.where(used, start, copies), group < groups)
    tl.store(starts + groups, copies)
