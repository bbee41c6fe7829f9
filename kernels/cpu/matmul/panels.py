"""The loop that the float32 and bfloat16 matmuls share: tiles of rows against a task's panels."""

from typing import Any

from numba import float32

from sameseed.kernels.cpu.jit.memory import load_first, prefetch, present, store_first
from sameseed.kernels.cpu.jit.processor import AVX512
from sameseed.kernels.cpu.jit.vectors import LANES, full, inline
from sameseed.kernels.cpu.tiles import any_height, next_height

PANELS = 2 if AVX512 else 1  # in a task. Only AVX-512 has the registers for two tiles side by side.
_AHEAD = 128 * LANES


@inline
def place_of(task: int, panels: int) -> tuple[int, int, int]:
    """A task's block of rows, its first panel, and its number of panels."""
    block, index = divmod(task, (panels + PANELS - 1) // PANELS)
    return block, index * PANELS, min(PANELS, panels - index * PANELS)


def block_product(add_step: Any, step_width: int) -> Any:
    """`add_step(tile, inputs, stride, weights)` multiplies `step_width` words of each row by one vector."""

    @any_height
    def tile_product(zeros: Any, a: Any, row: int, column: int, first: Any, second: Any, ahead: int) -> None:
        left, right, inputs = zeros, zeros, a.x[row]
        for step in range(a.x.width // step_width):
            prefetch(first + (step * LANES + ahead))
            left = add_step(left, inputs + step * step_width, a.x.stride, first + step * LANES)
            if PANELS == 2:
                prefetch(second + (step * LANES + ahead))
                right = add_step(right, inputs + step * step_width, a.x.stride, second + step * LANES)
        _store_tile(left, a, row, column)
        if PANELS == 2:
            _store_tile(right, a, row, column + LANES)

    @inline
    def product(a: Any, block: int, panel: int, panels: int, weights: Any, stride: int) -> None:
        row, end = block * a.block, min(a.out.rows, (block + 1) * a.block)
        # Many rows take long enough to fetch all of the next task's panels meanwhile.
        ahead = _AHEAD if end - row <= 2 else PANELS * stride
        while row < end:
            height = next_height(end - row)
            tile_product(height, a, row, panel * LANES, weights, weights + (panels - 1) * stride, ahead)
            row += height

    return product


@inline
def _store_tile(tile: Any, a: Any, row: int, column: int) -> None:
    bias = bias_at(a, column)
    for offset in range(len(tile)):
        store_first(a.out[row + offset] + column, tile[offset] + bias, a.out.width - column)


@inline
def bias_at(a: Any, column: int) -> Any:
    return load_first(a.bias + column, a.out.width - column) if present(a.bias) else full(0, float32)
