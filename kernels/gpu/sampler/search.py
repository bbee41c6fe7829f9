"""Finds the depth at which a row's likeliest tokens reach a count or a mass, without sorting them.

Depths are compared by their bits. Mass is summed in fixed point, so the order of the tokens does not matter.
"""

import triton
import triton.language as tl

from sameseed.kernels.gpu.constants import INFINITY
from sameseed.kernels.gpu.sampler.scratch import DIGIT_BITS, DIGITS, depth_of

UNIT_MASS = tl.constexpr(2.0**40)  # the best token's mass; leaves room for a vocabulary of 2**22
SEARCH_TILE = tl.constexpr(512)


@triton.jit
def bits_of(depth: tl.tensor) -> tl.tensor:
    return depth.to(tl.int32, bitcast=True)


@triton.jit
def mass_of(depth: tl.tensor) -> tl.tensor:
    return (tl.exp(-depth) * UNIT_MASS).to(tl.int64)


@triton.jit
def share_of(mass: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    return tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)


@triton.jit
def reached_at(
    edges: tl.tensor,
    scores: tl.tensor,
    length: tl.tensor,
    best: tl.tensor,
    divisor: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """For each edge, the count or mass of the scores that are no deeper. An edge is a depth's bits."""
    reached = tl.full((DIGITS, SEARCH_TILE), 0, tl.int64 if BY_MASS else tl.int32)
    for start in range(0, length, SEARCH_TILE):
        index = start + tl.arange(0, SEARCH_TILE)
        depth = depth_of(tl.load(scores + index, index < length, -INFINITY), best, divisor)
        within = bits_of(depth)[None, :] <= edges[:, None]
        reached += tl.where(within, mass_of(depth)[None, :], 0) if BY_MASS else within.to(tl.int32)
    return tl.sum(reached, axis=1)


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
    """The least depth down to which the scores' count or mass reaches `wanted`, but at most `bound`.

    A radix search: each pass over the scores settles one more digit of the result.
    """
    found = tl.full((), 0, tl.int32)
    for done in range(DIGIT_BITS, 32 + DIGIT_BITS, DIGIT_BITS):
        shift = 32 - done
        found <<= DIGIT_BITS
        prefixes = tl.minimum(found + tl.arange(0, DIGITS), bits_of(bound) >> shift)
        edges = prefixes << shift | ((1 << shift) - 1)
        found += tl.sum((reached_at(edges, scores, length, best, divisor, BY_MASS) < wanted).to(tl.int32))
        found = tl.minimum(found, bits_of(bound) >> shift)
    return found.to(tl.float32, bitcast=True)
