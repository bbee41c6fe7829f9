"""Adapters' updates, in float32. A task takes one block of rows through both small matrices."""

from typing import Annotated, Any, NamedTuple

from numba import float32

from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers, IntegerTable
from sameseed.kernels.cpu.jit.memory import load_first, prefetch, store_first
from sameseed.kernels.cpu.jit.vectors import LANES, fma, full, inline, total
from sameseed.kernels.cpu.tiles import add_product, any_height, next_height
from sameseed.kernels.operands import ADAPTER_BLOCK, NONE

_RANKS = 4  # whose sums are taken together


class _LowRank:
    a: FloatTable
    b: FloatTable
    ranks: Integers
    scales: Floats


class _Blocks:
    adapters: Integers
    rows: IntegerTable


class Adapt(NamedTuple):
    x: FloatTable
    update: Annotated[Any, _LowRank]
    blocks: Annotated[Any, _Blocks]
    out: FloatTable


def scratch_floats(max_rank: int) -> int:
    return ADAPTER_BLOCK * (max_rank + _RANKS)


def adapt(a: Adapt, first: int, last: int, hidden: Floats) -> None:
    for block in range(first, last):
        adapter, rows = a.blocks.adapters[block], a.blocks.rows[block]
        rank = 0 if adapter == NONE else a.update.ranks[adapter]
        if rank == 0:
            continue
        count = 0
        while count < ADAPTER_BLOCK and rows[count] != NONE:
            count += 1
        for start in range(0, rank, _RANKS):
            for index in range(count):
                _shrink(a, adapter, start, rank, a.x[rows[index]], hidden + index * (rank + _RANKS))
        for column in range(0, a.out.width, LANES):
            done = 0
            while done < count:
                height = next_height(count - done)
                _expand(height, a, adapter, rank, hidden + done * (rank + _RANKS), rows + done, column)
                done += height


@inline
def _shrink(a: Adapt, adapter: int, start: int, rank: int, x: Any, hidden: Any) -> None:
    """Four of a row's products with A. Past the rank, the last one is repeated and never read."""
    width, matrix = a.x.width, a.update.a[adapter]
    first, second = matrix + start * width, matrix + min(start + 1, rank - 1) * width
    third, fourth = matrix + min(start + 2, rank - 1) * width, matrix + min(start + 3, rank - 1) * width
    one = two = three = four = full(0, float32)
    for i in range(0, width, LANES):
        for line in range(_RANKS):  # the next four rows of A, which follow in memory
            prefetch(first + (_RANKS * (width + i) + line * LANES))
        inputs = load_first(x + i, width - i)
        one = fma(inputs, load_first(first + i, width - i), one)
        two = fma(inputs, load_first(second + i, width - i), two)
        three = fma(inputs, load_first(third + i, width - i), three)
        four = fma(inputs, load_first(fourth + i, width - i), four)
    scale = a.update.scales[adapter]
    hidden[start], hidden[start + 1] = total(one) * scale, total(two) * scale
    hidden[start + 2], hidden[start + 3] = total(three) * scale, total(four) * scale


@any_height
def _expand(tile: Any, a: Adapt, adapter: int, rank: int, hidden: Any, rows: Any, column: int) -> None:
    width, matrix = a.out.width, a.update.b[adapter] + column
    for index in range(rank):
        prefetch(matrix + (index * width + 4 * LANES))
        tile = add_product(
            tile, hidden + index, rank + _RANKS, load_first(matrix + index * width, width - column)
        )
    for offset in range(len(tile)):
        out = a.out[rows[offset]] + column
        store_first(out, load_first(out, width - column) + tile[offset], width - column)
