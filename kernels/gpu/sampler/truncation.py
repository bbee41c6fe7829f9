"""Top-k, top-p and min-p without a sort: together they are one limit on a token's depth.

The tokens near the limit are gathered into a shortlist, on which one program finds it exactly. With top-k,
the row's peaks keep that list short. Top-p alone can leave most of the vocabulary, so all tiles first
narrow the range of depths together, in a few rounds.
"""

import triton
import triton.language as tl

from sameseed.kernels.gpu.constants import INFINITY, LOG_MIN_P, NONE, TEMPERATURE, TOP_K, TOP_P
from sameseed.kernels.gpu.launch import kernel, power_of_two
from sameseed.kernels.gpu.sampler.scratch import (
    BEST,
    BOUND,
    DIGIT_BITS,
    DIGITS,
    DIVISOR,
    LIMIT,
    LISTED,
    MASSES,
    NO_ENTRY,
    PEAKS,
    ROUNDS,
    SCALES,
    TALLIES,
    WINNER,
    Scratch,
    depth_of,
)
from sameseed.kernels.gpu.sampler.search import (
    SEARCH_TILE,
    bits_of,
    least_depth,
    mass_of,
    reached_at,
    share_of,
)
from sameseed.kernels.operands import Rows, SlotTables

DEEPEST = tl.constexpr(3e38)  # deeper than any score, but not than a ban
LAST_EDGE = tl.constexpr(2**31 - 1)  # past the bits of any depth
MANTISSA_BITS = tl.constexpr(23)


def truncate(rows: Rows, tables: SlotTables, scratch: Scratch) -> None:
    settings = (rows.slots, tables.reals, tables.wholes, tables.reals.stride(0), tables.wholes.stride(0))
    results = (scratch.scales, scratch.tallies)
    vocabulary, peaks = tables.vocabulary, scratch.peaks.shape[1]
    bound_row[(scratch.rows,)](
        scratch.peaks, rows.forced, *results, *settings, vocabulary, peaks, power_of_two(peaks)
    )
    for done in range(ROUNDS.value):
        narrow_tile[scratch.rows, scratch.tiles](
            scratch.scores, scratch.peaks, done, *results, *settings, vocabulary, scratch.tile
        )
    shortlist_tile[scratch.rows, scratch.tiles](
        scratch.scores, scratch.peaks, scratch.shortlist, *results, *settings, vocabulary, scratch.tile
    )
    limit_row[(scratch.rows,)](
        scratch.shortlist, *results, *settings, vocabulary, scratch.shortlist.stride(0)
    )


@triton.jit
def top_k_and_p(reals: tl.tensor, wholes: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    top_k = tl.load(wholes + TOP_K)
    return tl.where(top_k < VOCABULARY, top_k, 0), tl.load(reals + TOP_P)


@triton.jit
def edges_below(ceiling: tl.tensor, done: tl.tensor) -> tl.tensor:
    """Where a round measures the mass. The first round's edges halve the depth, and later ones are finer."""
    steps = DIGITS - 1 - tl.arange(0, DIGITS)
    return tl.where(steps == 0, LAST_EDGE, ceiling - (steps << (MANTISSA_BITS - done * DIGIT_BITS)))


@triton.jit
def nucleus_range(
    tallies: tl.tensor, bound: tl.tensor, top_p: tl.tensor, rounds: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What the first `rounds` rounds have shown: the limit's bits are above a floor and at most a ceiling.

    The third result is the mass that the tokens past the floor must supply.
    """
    wanted = share_of(tl.load(tallies + MASSES + DIGITS - 1), top_p)  # the last edge takes in the whole row
    floor, ceiling, missing = tl.full((), -1, tl.int32), bits_of(bound), wanted
    for done in range(rounds):
        edges = edges_below(ceiling, done)
        reached = tl.load(tallies + MASSES + done * DIGITS + tl.arange(0, DIGITS))
        floor = tl.max(tl.where(reached < wanted, tl.maximum(edges, floor), floor))
        ceiling = tl.min(tl.where(reached < wanted, ceiling, tl.minimum(edges, ceiling)))
        missing = tl.min(tl.where(reached < wanted, tl.minimum(wanted - reached, missing), missing))
    return floor, ceiling, missing


@triton.jit
def peak_bits(peaks: tl.tensor, tile_index: tl.tensor, best: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The depth of a tile's likeliest token."""
    peak = tl.max(tl.load(peaks + tile_index * PEAKS + tl.arange(0, PEAKS)))
    return bits_of(depth_of(peak, best, divisor))


@kernel(steady=("peaks",), warps=8)
def bound_row(
    peaks: tl.tensor,
    forced: tl.tensor,
    scales: tl.tensor,
    tallies: tl.tensor,
    slots: tl.tensor,
    reals: tl.tensor,
    wholes: tl.tensor,
    REALS_STRIDE: tl.constexpr,
    WHOLES_STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    ROW_PEAKS: tl.constexpr,
    PEAKS_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot == NONE:
        return
    reals += slot * REALS_STRIDE
    peaks += row * ROW_PEAKS
    index = tl.arange(0, PEAKS_TILE)
    best = tl.max(tl.load(peaks + index, index < ROW_PEAKS, -INFINITY))
    by_chance = (tl.abs(best) < INFINITY) & (tl.load(forced + row) == NONE)
    divisor = tl.where(by_chance, tl.minimum(tl.load(reals + TEMPERATURE), DEEPEST), 0)

    # Min-p is left to the limit, since top-p needs the mass of all that top-k keeps.
    bound = tl.full((), DEEPEST, tl.float32)
    top_k, top_p = top_k_and_p(reals, wholes + slot * WHOLES_STRIDE, VOCABULARY)
    if (divisor > 0) & (top_k > 0):
        bound = least_depth(peaks, ROW_PEAKS, best, divisor, top_k, bound, False)  # k peaks are k tokens
    elif top_p < 1:
        bound = tl.log(2 * VOCABULARY / (1 - top_p))  # all deeper tokens together hold under 1 - top_p

    tl.store(scales + row * SCALES + BEST, best)
    tl.store(scales + row * SCALES + DIVISOR, divisor)
    tl.store(scales + row * SCALES + BOUND, bound)
    column = tl.arange(0, TALLIES)
    tl.store(tallies + row * TALLIES + column, tl.where(column == WINNER, NO_ENTRY, 0))


@kernel(steady=("scores", "peaks"))
def narrow_tile(
    scores: tl.tensor,
    peaks: tl.tensor,
    done: tl.tensor,
    scales: tl.tensor,
    tallies: tl.tensor,
    slots: tl.tensor,
    reals: tl.tensor,
    wholes: tl.tensor,
    REALS_STRIDE: tl.constexpr,
    WHOLES_STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add a tile's mass at each edge of the round that follows `done` others."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot == NONE:
        return
    scales += row * SCALES
    tallies += row * TALLIES
    best, divisor = tl.load(scales + BEST), tl.load(scales + DIVISOR)
    top_k, top_p = top_k_and_p(reals + slot * REALS_STRIDE, wholes + slot * WHOLES_STRIDE, VOCABULARY)
    if (divisor == 0) | (top_k > 0) | (top_p >= 1):
        return
    ceiling = nucleus_range(tallies, tl.load(scales + BOUND), top_p, done)[1]
    tile_index = row * tl.num_programs(1) + tl.program_id(1)
    if (done == 0) | (peak_bits(peaks, tile_index, best, divisor) <= ceiling):
        masses = reached_at(edges_below(ceiling, done), scores + tile_index * TILE, TILE, best, divisor, True)
        tl.atomic_add(tallies + MASSES + done * DIGITS + tl.arange(0, DIGITS), masses, sem="relaxed")


@kernel(steady=("scores", "peaks", "shortlist"), warps=8)
def shortlist_tile(
    scores: tl.tensor,
    peaks: tl.tensor,
    shortlist: tl.tensor,
    scales: tl.tensor,
    tallies: tl.tensor,
    slots: tl.tensor,
    reals: tl.tensor,
    wholes: tl.tensor,
    REALS_STRIDE: tl.constexpr,
    WHOLES_STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot == NONE:
        return
    scales += row * SCALES
    best, divisor, bound = tl.load(scales + BEST), tl.load(scales + DIVISOR), tl.load(scales + BOUND)
    top_k, top_p = top_k_and_p(reals + slot * REALS_STRIDE, wholes + slot * WHOLES_STRIDE, VOCABULARY)
    if (divisor == 0) | ((top_k == 0) & (top_p >= 1)):
        return
    tallies += row * TALLIES
    floor, ceiling, _ = nucleus_range(tallies, bound, top_p, tl.where(top_k == 0, ROUNDS, 0))
    tile_index = row * tl.num_programs(1) + tl.program_id(1)
    if peak_bits(peaks, tile_index, best, divisor) > ceiling:
        return

    value = tl.load(scores + tile_index * TILE + tl.arange(0, TILE))
    bits = bits_of(depth_of(value, best, divisor))
    listed = ((floor < bits) & (bits <= ceiling)).to(tl.int32)
    start = tl.atomic_add(tallies + LISTED, tl.sum(listed).to(tl.int64), sem="relaxed")
    shortlist += row * tl.num_programs(1) * TILE + start
    tl.store(shortlist + tl.cumsum(listed, axis=0) - 1, value, listed != 0)


@kernel(steady=("shortlist",), warps=8)
def limit_row(
    shortlist: tl.tensor,
    scales: tl.tensor,
    tallies: tl.tensor,
    slots: tl.tensor,
    reals: tl.tensor,
    wholes: tl.tensor,
    REALS_STRIDE: tl.constexpr,
    WHOLES_STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SHORTLIST_STRIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot == NONE:
        return
    scales += row * SCALES
    best, divisor, limit = tl.load(scales + BEST), tl.load(scales + DIVISOR), tl.load(scales + BOUND)
    if divisor == 0:
        return
    reals += slot * REALS_STRIDE
    top_k, top_p = top_k_and_p(reals, wholes + slot * WHOLES_STRIDE, VOCABULARY)
    shortlist += row * SHORTLIST_STRIDE
    tallies += row * TALLIES
    length = tl.load(tallies + LISTED).to(tl.int32)

    if top_k > 0:
        limit = least_depth(shortlist, length, best, divisor, top_k, limit, False)
        mass = tl.full((), 0, tl.int64)
        for start in range(0, length, SEARCH_TILE):
            index = start + tl.arange(0, SEARCH_TILE)
            depth = depth_of(tl.load(shortlist + index, index < length, -INFINITY), best, divisor)
            mass += tl.sum(tl.where(depth <= limit, mass_of(depth), 0))
        wanted = share_of(mass, top_p)
    else:
        wanted = nucleus_range(tallies, limit, top_p, ROUNDS)[2]
    if top_p < 1:
        limit = least_depth(shortlist, length, best, divisor, wanted, limit, True)
    tl.store(scales + LIMIT, tl.minimum(limit, -tl.load(reals + LOG_MIN_P)))
