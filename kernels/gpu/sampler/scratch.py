"""What the sampler's kernels hand to each other."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.launch import power_of_two, tiles_in

PEAKS = tl.constexpr(32)  # a peak is the best score among a tile's tokens with one id modulo 32
NO_ENTRY = tl.constexpr(-(2**63))  # below every `entry`
DIGIT_BITS = tl.constexpr(4)  # the bits that one pass of a radix search settles
DIGITS = tl.constexpr(2**DIGIT_BITS.value)
ROUNDS = tl.constexpr(3)  # the passes over the vocabulary in which top-p narrows its search

# The columns of `Scratch.scales`. A token's depth is (BEST - its score) / DIVISOR: the logarithm of
# how much likelier the best token is.
BEST = tl.constexpr(0)  # inf after a logit that is not finite, and -inf if every token is banned
DIVISOR = tl.constexpr(1)  # the temperature, or 0 if the row draws no noise
BOUND = tl.constexpr(2)  # no deeper token can survive
LIMIT = tl.constexpr(3)  # exactly the tokens this deep or less survive
SCALES = tl.constexpr(4)

# The columns of `Scratch.tallies`, which programs update atomically.
LISTED = tl.constexpr(0)  # the length of the shortlist
WINNER = tl.constexpr(1)  # an `entry`
MASSES = tl.constexpr(2)  # the first of ROUNDS * DIGITS: the row's mass at each edge of each round
TALLIES = tl.constexpr(64)

# The columns of `Scratch.noise`: three words of the Philox counter, two of its key, and a flag.
MARKED = tl.constexpr(5)
NOISE = tl.constexpr(6)


def tile_for(width: int) -> int:
    return min(max(power_of_two(width), 256), 4096)


class Scratch:
    def __init__(self, logits: Tensor, vocabulary: int) -> None:
        self.rows = len(logits)
        self.tile = tile_for(vocabulary)
        self.tiles = tiles_in(vocabulary, self.tile)
        self.scores = logits.new_empty(self.rows, self.tiles * self.tile)  # -inf past the vocabulary
        self.peaks = logits.new_empty(self.rows, self.tiles * PEAKS.value)
        self.shortlist = torch.empty_like(self.scores)  # the scores near the limit, in any order
        self.scales = logits.new_empty(self.rows, SCALES.value)
        self.tallies = logits.new_empty(self.rows, TALLIES.value, dtype=torch.int64)
        self.noise = logits.new_empty(self.rows, NOISE.value, dtype=torch.int32)


@triton.jit
def depth_of(scores: tl.tensor, best: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Never negative, not even -0, so that depths and their bits have the same order."""
    return tl.abs(tl.div_rn(best - scores, divisor))


@triton.jit
def entry(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An integer that is larger for a larger value, and among equal values for a lower token."""
    bits = value.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ordered.to(tl.int64) << 32 | (0x7FFFFFFF - token).to(tl.int64)


@triton.jit
def token_of(entries: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - (entries & 0x7FFFFFFF).to(tl.int32)
