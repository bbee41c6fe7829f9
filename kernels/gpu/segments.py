"""Deals out tiles of rows that come in segments of any length: a step's sequences, or the experts' groups.

Only the card knows the lengths. So each segment gets one spare tile, and a program with no rows returns.
"""

import triton
import triton.language as tl

SEARCH_TILE = tl.constexpr(256)


def tiles_in_segments(rows: int, segments: int, tile: int) -> int:
    return rows // tile + segments


@triton.jit
def segment_of(
    tile: tl.tensor, starts: tl.tensor, segments: tl.tensor, ROWS: tl.constexpr, GROUP: tl.constexpr = 1
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's segment, that segment's start and number of rows, and the tile's first row within it.

    Each unit of `starts` is `GROUP` rows, and segment s begins at tile `starts[s] * GROUP // ROWS + s`.
    """
    begun = 0
    for searched in range(0, segments, SEARCH_TILE):
        other = searched + tl.arange(0, SEARCH_TILE)
        first_tile = tl.load(starts + other, other < segments, 0) * GROUP // ROWS + other
        begun += tl.sum(((other < segments) & (first_tile <= tile)).to(tl.int32))
    segment = begun - 1
    start = tl.load(starts + segment)
    rows = (tl.load(starts + segment + 1) - start) * GROUP
    return segment, start, rows, (tile - start * GROUP // ROWS - segment) * ROWS
