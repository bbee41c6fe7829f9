"""Adapters' updates. A block's rows go through A in slices of the inputs, and their sum through B.

The slices give a small batch enough programs. Their number and every tile follow from the shape alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import ADAPTER_BLOCK, NONE
from sameseed.kernels.gpu.launch import await_inputs, kernel, tiles_in
from sameseed.kernels.operands import AdapterBlocks, LowRank

RANKS, INPUTS, OUTPUTS = tl.constexpr(16), tl.constexpr(128), tl.constexpr(128)  # in a tile
MOST_SLICES = 8


def adapt(x: Tensor, update: LowRank, blocks: AdapterBlocks, out: Tensor) -> None:
    (_, max_rank, inputs), outputs, count = update.a.shape, out.shape[1], len(blocks.adapters)
    rank_tiles, slices = tiles_in(max_rank, RANKS.value), min(tiles_in(inputs, 4 * INPUTS.value), MOST_SLICES)
    hidden = x.new_empty(count, rank_tiles, slices, ADAPTER_BLOCK.value, RANKS.value, dtype=torch.float32)
    shrink[count, rank_tiles, slices](
        x, update.a, update.ranks, blocks.adapters, blocks.rows, hidden,
        inputs, x.stride(0), update.a.stride(0), rank_tiles, slices,
    )  # fmt: skip
    expand[count, tiles_in(outputs, OUTPUTS.value)](
        hidden, update.b, update.ranks, update.scales, blocks.adapters, blocks.rows, out,
        outputs, out.stride(0), update.b.stride(0), rank_tiles, slices,
    )  # fmt: skip


@triton.jit
def own_block(
    adapters: tl.tensor, rows: tl.tensor, ranks: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its adapter, that adapter's rank here, and a column of its rows."""
    adapter = tl.load(adapters + tl.program_id(0)).to(tl.int64)
    row = tl.load(rows + tl.program_id(0) * ADAPTER_BLOCK + tl.arange(0, ADAPTER_BLOCK)).to(tl.int64)
    return adapter, tl.load(ranks + adapter, adapter != NONE, 0), row[:, None]


@triton.jit
def hidden_tile(
    hidden: tl.tensor, rank_tile: tl.tensor, part: tl.tensor, rank_tiles: tl.tensor, slices: tl.tensor
) -> tl.tensor:
    tile = (tl.program_id(0).to(tl.int64) * rank_tiles + rank_tile) * slices + part
    return (
        hidden
        + (tile * ADAPTER_BLOCK + tl.arange(0, ADAPTER_BLOCK))[:, None] * RANKS
        + tl.arange(0, RANKS)[None, :]
    )


@kernel(steady=("x", "a", "hidden", "inputs", "x_stride", "a_stride"), early=True)
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    adapters: tl.tensor,
    rows: tl.tensor,
    hidden: tl.tensor,
    inputs: tl.tensor,
    x_stride: tl.tensor,
    a_stride: tl.tensor,
    rank_tiles: tl.tensor,
    slices: tl.tensor,
) -> None:
    await_inputs()
    adapter, rank, row = own_block(adapters, rows, ranks)
    rank_tile, part = tl.program_id(1), tl.program_id(2)
    if rank_tile * RANKS >= rank:
        return
    index = (rank_tile * RANKS + tl.arange(0, RANKS))[None, :]
    a += adapter * a_stride + index * inputs
    total = tl.full((ADAPTER_BLOCK, RANKS), 0, tl.float32)
    for tile in range(part, (inputs + INPUTS - 1) // INPUTS, slices):
        k = tile * INPUTS + tl.arange(0, INPUTS)
        values = tl.load(x + row * x_stride + k[None, :], (row != NONE) & (k < inputs)[None, :], 0)
        weights = tl.load(a + k[:, None], (index < rank) & (k < inputs)[:, None], 0)
        total = tl.dot(values, weights, total, input_precision="ieee")
    tl.store(hidden_tile(hidden, rank_tile, part, rank_tiles, slices), total)


@kernel(steady=("hidden", "b", "out", "outputs", "out_stride", "b_stride"), early=True)
def expand(
    hidden: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    adapters: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    out_stride: tl.tensor,
    b_stride: tl.tensor,
    rank_tiles: tl.tensor,
    slices: tl.tensor,
) -> None:
    await_inputs()
    adapter, rank, row = own_block(adapters, rows, ranks)
    if rank == 0:
        return
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    total = tl.full((ADAPTER_BLOCK, OUTPUTS), 0, tl.float32)
    for rank_tile in range((rank + RANKS - 1) // RANKS):
        shrunk = tl.full((ADAPTER_BLOCK, RANKS), 0, tl.float32)
        for part in range(slices):
            shrunk += tl.load(hidden_tile(hidden, rank_tile, part, rank_tiles, slices))
        index = tl.arange(0, RANKS)[:, None] + rank_tile * RANKS
        weights = tl.load(
            b + adapter * b_stride + index * outputs + output, (index < rank) & (output < outputs), 0
        )
        total = tl.dot(shrunk.to(weights.dtype), weights, total, input_precision="ieee")
    out, inside = out + row * out_stride + output, (row != NONE) & (output < outputs)
    before = tl.load(out, inside, 0).to(tl.float32)
    tl.debug_barrier()  # the load and the store may give an element to different warps
    tl.store(out, before + total * tl.load(scales + adapter), inside)
