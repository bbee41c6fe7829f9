"""The Gumbel-max draw among the tokens that survived."""

import triton.language as tl

from sameseed.kernels.gpu.constants import INFINITY, NO_TOKEN_LEFT, NONE, NOT_FINITE
from sameseed.kernels.gpu.launch import kernel
from sameseed.kernels.gpu.sampler.noise import gumbel
from sameseed.kernels.gpu.sampler.scratch import (
    BEST,
    DIVISOR,
    LIMIT,
    MARKED,
    NOISE,
    PEAKS,
    SCALES,
    TALLIES,
    WINNER,
    Scratch,
    depth_of,
    entry,
    token_of,
)
from sameseed.kernels.operands import Rows, Samples

NOISE_RANGE = tl.constexpr(26.0)  # noise lies between -2.82 and 22.88, so no deeper token can beat the best


def draw(rows: Rows, scratch: Scratch, out: Samples) -> None:
    common = (rows.slots, scratch.scales, scratch.tallies, scratch.noise)
    draw_tile[scratch.rows, scratch.tiles](*common, scratch.scores, scratch.peaks, scratch.tile)
    announce_row[(scratch.rows,)](*common, rows.forced, out.tokens, out.marked)


@kernel(steady=("scores", "peaks"), warps=8)
def draw_tile(
    slots: tl.tensor,
    scales: tl.tensor,
    tallies: tl.tensor,
    noise: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tl.load(slots + row) == NONE:
        return
    scales += row * SCALES
    best, divisor = tl.load(scales + BEST), tl.load(scales + DIVISOR)
    tile_index = row * tl.num_programs(1) + tile
    peak = tl.max(tl.load(peaks + tile_index * PEAKS + tl.arange(0, PEAKS)))
    scores += tile_index * TILE + tl.arange(0, TILE)
    token = tile * TILE + tl.arange(0, TILE)
    winner = tallies + row * TALLIES + WINNER

    if divisor == 0:
        if peak == best:
            tl.atomic_max(winner, tl.max(entry(tl.load(scores), token)), sem="relaxed")
    else:
        limit = tl.minimum(tl.load(scales + LIMIT), NOISE_RANGE)
        if depth_of(peak, best, divisor) <= limit:
            depth = depth_of(tl.load(scores), best, divisor)
            noisy = tl.where(
                depth <= limit, gumbel(noise + row * NOISE, tile * TILE, TILE) - depth, -INFINITY
            )
            tl.atomic_max(winner, tl.max(entry(noisy, token)), sem="relaxed")


@kernel(warps=1)
def announce_row(
    slots: tl.tensor,
    scales: tl.tensor,
    tallies: tl.tensor,
    noise: tl.tensor,
    forced: tl.tensor,
    tokens: tl.tensor,
    marked: tl.tensor,
) -> None:
    row = tl.program_id(0)
    if tl.load(slots + row) == NONE:
        return
    best, forced_token = tl.load(scales + row * SCALES + BEST), tl.load(forced + row)
    token = tl.where(best == -INFINITY, NO_TOKEN_LEFT, token_of(tl.load(tallies + row * TALLIES + WINNER)))
    token = tl.where(forced_token == NONE, token, forced_token)
    tl.store(tokens + row, tl.where(best == INFINITY, NOT_FINITE, token))
    tl.store(marked + row, tl.load(noise + row * NOISE + MARKED))
