"""The loop that the float32 and bfloat16 matmuls share: tiles of rows against a task's panels."""

from typing import Any, NamedTuple

from numba import float32, int64

from sameseed.kernels.cpu.jit.launch import Integers
from sameseed.kernels.cpu.jit.memory import load_first, prefetch, present, store_first
from sameseed.kernels.cpu.jit.processor import AVX512
from sameseed.kernels.cpu.jit.vectors import LANES, full, inline
from sameseed.kernels.cpu.tiles import any_height, next_height

PANELS = 2 if AVX512 else 1  # in a task. Only AVX-512 has the registers for two tiles side by side.
_AHEAD = 128 * LANES


class Tiling(NamedTuple):
    """A task multiplies one block of rows by a few panels. In a stack, a block is one expert's group."""

    block: int  # the most rows in a block, which stays in the L2 cache while every panel multiplies it
    panels: int  # of the matrix, or of one expert
    experts: Integers = None  # as in `Routes`
    starts: Integers = None
    first_expert: int = 0  # of the stack
    expert_count: int = 0


@inline
def place_of(a: Any, task: int, task_panels: int) -> tuple[int, int, int, int, int]:
    """A task's first row, the end of its rows, its first column, its first panel and its number of panels."""
    tiling = a.tiling
    block, index = divmod(task, (tiling.panels + task_panels - 1) // task_panels)
    panel = index * task_panels
    column, panels = panel * LANES, min(task_panels, tiling.panels - panel)
    if not present(tiling.experts):
        return block * tiling.block, min(a.out.rows, (block + 1) * tiling.block), column, panel, panels
    expert = tiling.experts[block] - tiling.first_expert
    row, end = int64(tiling.starts[block]), int64(tiling.starts[block + 1])
    return (
        row,
        end if 0 <= expert < tiling.expert_count else row,
        column,
        expert * tiling.panels + panel,
        panels,
    )


def block_product(add_step: Any, step_width: int) -> Any:
    """`add_step(tile, inputs, stride, weights)` multiplies `step_width` words of each row by one vector."""

    @any_height
    def tile_product(
        zeros: Any, a: Any, row: int, column: int, panel: int, first: Any, second: Any, ahead: int
    ) -> None:
        left, right, inputs = zeros, zeros, a.x[row]
        for step in range(a.x.width // step_width):
            prefetch(first + (step * LANES + ahead))
            left = add_step(left, inputs + step * step_width, a.x.stride, first + step * LANES)
            if PANELS == 2:
                prefetch(second + (step * LANES + ahead))
                right = add_step(right, inputs + step * step_width, a.x.stride, second + step * LANES)
        _store_tile(left, a, row, column, panel)
        if PANELS == 2:
            _store_tile(right, a, row, column + LANES, panel + 1)

    @inline
    def product(a: Any, place: tuple[int, ...], weights: Any, stride: int) -> None:
        row, end, column, panel, panels = place
        # Many rows take long enough to fetch all of the next task's panels meanwhile.
        ahead = _AHEAD if end - row <= 2 else PANELS * stride
        while row < end:
            height = next_height(end - row)
            tile_product(height, a, row, column, panel, weights, weights + (panels - 1) * stride, ahead)
            row += height

    return product


@inline
def _store_tile(tile: Any, a: Any, row: int, column: int, panel: int) -> None:
    bias = bias_at(a, column, panel)
    for offset in range(len(tile)):
        store_first(a.out[row + offset] + column, tile[offset] + bias, a.out.width - column)


@inline
def bias_at(a: Any, column: int, panel: int) -> Any:
    return load_first(a.bias + panel * LANES, a.out.width - column) if present(a.bias) else full(0, float32)
