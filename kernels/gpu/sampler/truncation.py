"""Top-k, top-p and min-p without a sort: together they are one limit on a token's depth.

A cheap bound first rules out nearly every token. The rest are gathered into a shortlist, on which a radix
search finds the limit exactly. Mass is summed in fixed point, so the shortlist's order does not matter.
"""

import triton
import triton.language as tl

from sameseed.kernels.gpu.constants import INFINITY, LOG_MIN_P, NONE, TEMPERATURE, TOP_K, TOP_P
from sameseed.kernels.gpu.launch import kernel, power_of_two
from sameseed.kernels.gpu.sampler.scratch import (
    BEST,
    BOUND,
    DIVISOR,
    LIMIT,
    LISTED,
    MASS,
    NO_ENTRY,
    PEAKS,
    SCALES,
    TALLIES,
    WINNER,
    Scratch,
    depth_of,
)
from sameseed.kernels.operands import Rows, SlotTables

DEEPEST = tl.constexpr(3e38)  # deeper than any score, but not than a ban
UNIT_MASS = tl.constexpr(2.0**40)  # of the best token; leaves room for a vocabulary of 2**22
SEARCH_TILE = tl.constexpr(512)
DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(2**DIGIT_BITS.value)


def truncate(rows: Rows, tables: SlotTables, scratch: Scratch) -> None:
    settings = (rows.slots, tables.reals, tables.wholes, tables.reals.stride(0), tables.wholes.stride(0))
    results = (scratch.scales, scratch.tallies)
    vocabulary, peaks = tables.vocabulary, scratch.peaks.shape[1]
    bound_row[(scratch.rows,)](
        scratch.peaks, rows.forced, *results, *settings, vocabulary, peaks, power_of_two(peaks)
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
def mass_of(depth: tl.tensor) -> tl.tensor:
    return (tl.exp(-depth) * UNIT_MASS).to(tl.int64)


@triton.jit
def least_depth(
    scores: tl.tensor,
    length: tl.tensor,
    best: tl.tensor,
    divisor: tl.tensor,
    wanted: tl.tensor,
    bound: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The least depth down to which the scores' count or mass reaches `wanted`, but at most `bound`."""
    digit = tl.arange(0, DIGITS)
    found = tl.full((), 0, tl.int32)
    for done in range(DIGIT_BITS, 32 + DIGIT_BITS, DIGIT_BITS):
        shift = 32 - done
        found <<= DIGIT_BITS
        reached = tl.full(digit.shape, 0, wanted.dtype)
        for start in range(0, length, SEARCH_TILE):
            index = start + tl.arange(0, SEARCH_TILE)
            depth = depth_of(tl.load(scores + index, index < length, -INFINITY), best, divisor)
            within = (depth.to(tl.int32, bitcast=True) >> shift)[None, :] <= (found + digit)[:, None]
            weights = tl.where(within, mass_of(depth)[None, :], 0) if BY_MASS else within.to(tl.int32)
            reached += tl.sum(weights, axis=1)
        found += tl.sum((reached < wanted).to(tl.int32))
        found = tl.minimum(found, bound.to(tl.int32, bitcast=True) >> shift)
    return found.to(tl.float32, bitcast=True)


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
    tl.store(tallies + row * TALLIES + LISTED, 0)
    tl.store(tallies + row * TALLIES + MASS, 0)
    tl.store(tallies + row * TALLIES + WINNER, NO_ENTRY)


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
    tile_index = row * tl.num_programs(1) + tl.program_id(1)
    peak = tl.max(tl.load(peaks + tile_index * PEAKS + tl.arange(0, PEAKS)))
    if (top_k > 0) & (depth_of(peak, best, divisor) > bound):
        return

    value = tl.load(scores + tile_index * TILE + tl.arange(0, TILE))
    depth = depth_of(value, best, divisor)
    if top_k == 0:
        tl.atomic_add(tallies + row * TALLIES + MASS, tl.sum(mass_of(depth)), sem="relaxed")
    listed = (depth <= bound).to(tl.int32)
    start = tl.atomic_add(tallies + row * TALLIES + LISTED, tl.sum(listed).to(tl.int64), sem="relaxed")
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
    length, mass = (
        tl.load(tallies + row * TALLIES + LISTED).to(tl.int32),
        tl.load(tallies + row * TALLIES + MASS),
    )

    if top_k > 0:
        limit = least_depth(shortlist, length, best, divisor, top_k, limit, False)
        for start in range(0, length, SEARCH_TILE):
            index = start + tl.arange(0, SEARCH_TILE)
            depth = depth_of(tl.load(shortlist + index, index < length, -INFINITY), best, divisor)
            mass += tl.sum(tl.where(depth <= limit, mass_of(depth), 0))
    if top_p < 1:
        wanted = tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
        limit = least_depth(shortlist, length, best, divisor, wanted, limit, True)
    tl.store(scales + LIMIT, tl.minimum(limit, -tl.load(reals + LOG_MIN_P)))
