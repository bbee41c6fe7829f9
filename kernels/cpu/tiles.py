"""The inner loop of matmul and attention: up to six rows of 16 sums, held in registers.

A sum takes its terms one at a time and in order. So a tile's height changes the speed, never the bits.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from sameseed.kernels.cpu.jit.processor import AVX512
from sameseed.kernels.cpu.jit.vectors import FLOATS, fused, inline, instruction, repeated

TILE_ROWS = 6  # with two operands and a constant, this fills AVX2's 16 registers


@intrinsic(prefer_literal=True)
def _zeros(_: Any, height: Any) -> Any:
    tile = types.UniTuple(FLOATS, height.literal_value)
    return instruction(tile, (height,), lambda context, *_: context.get_constant_null(tile))


@intrinsic
def add_product(_: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """The tile with `column[row * stride] * vector` added to each row."""

    def emit(_: Any, builder: Any, sums: Any, column: Any, stride: Any, vector: Any) -> Any:
        for row in range(tile.count):
            factor = repeated(
                builder, builder.load(builder.gep(column, [builder.mul(stride, stride.type(row))]))
            )
            sums = builder.insert_value(
                sums, fused(builder, factor, vector, builder.extract_value(sums, row)), row
            )
        return sums

    return instruction(tile, (tile, column, types.int64, FLOATS), emit)


@inline
def fits_twice(tile: Any) -> bool:
    """Whether the registers hold two such tiles. More sums in flight hide the multiplier's latency."""
    return AVX512 or 2 * len(tile) <= TILE_ROWS


def any_height(function: Any) -> Any:
    """Turn `function(tile of zeros, ...)` into `function(height, ...)`, compiled for each height."""
    function = inline(function)

    @inline
    def dispatch(height: int, *arguments: Any) -> None:
        if height == 6:
            function(_zeros(6), *arguments)
        elif height == 5:
            function(_zeros(5), *arguments)
        elif height == 4:
            function(_zeros(4), *arguments)
        elif height == 3:
            function(_zeros(3), *arguments)
        elif height == 2:
            function(_zeros(2), *arguments)
        else:
            function(_zeros(1), *arguments)

    return dispatch


@inline
def next_height(rows_left: int) -> int:
    """Split rows evenly, since a tile of few rows idles the multipliers: 8 become 4 + 4, not 6 + 2."""
    return (
        TILE_ROWS
        if rows_left > 2 * TILE_ROWS
        else (rows_left + 1) // 2
        if rows_left > TILE_ROWS
        else rows_left
    )
