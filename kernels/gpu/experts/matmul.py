"""Each group of rows times its expert's matrix, in one launch. A tile is summed as in the plain matmuls."""

from dataclasses import replace

import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu import matmul as dense
from sameseed.kernels.gpu.launch import ALL_REGISTERS, Card, await_inputs, kernel, tiles_in
from sameseed.kernels.gpu.matmul import Tile, multiply_tile, own_corner, traits
from sameseed.kernels.gpu.quantized import layout
from sameseed.kernels.gpu.quantized import matmul as quantized
from sameseed.kernels.gpu.quantized.matmul import multiply_quantized_tile
from sameseed.kernels.gpu.segments import segment_of, tiles_in_segments
from sameseed.kernels.operands import Matrix, Routes, Stack

# An expert has few inputs, so a program is short. With no more shared memory than this, two fit one of
# Hopper's processors, and one streams weights while the other looks for its group.
DENSE_SHARED_MEMORY = 112 << 10


class ExpertMatmul:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._tiles: dict[tuple[object, ...], tuple[Tile, ...]] = {}

    def __call__(self, x: Tensor, stack: Stack, routes: Routes, out: Tensor) -> None:
        weight, outputs, groups = stack.matrix, out.shape[1], len(routes.experts)
        x = quantized.in_order_of(weight, x)
        if (use := (quantized.form_of(weight), outputs, traits(x), traits(out))) not in self._tiles:
            # The first step, whatever its size, compiles and loads the tiles of all later ones.
            self._tiles[use] = tiles_for(self._card, x, weight)
            for tile in self._tiles[use]:
                launch(x, stack, routes, out, tile, programs=0)
        choose = quantized.choose if weight.coding else dense.choose
        tile = choose(self._tiles[use], tiles_in(len(x), groups), groups * outputs, self._card)
        launch(x, stack, routes, out, tile)


def tiles_for(card: Card, x: Tensor, weight: Matrix) -> tuple[Tile, ...]:
    if weight.coding:
        return quantized.tiles_for(card, x.dtype, weight)
    return dense.tiles_for(replace(card, shared_memory=min(card.shared_memory, DENSE_SHARED_MEMORY)), x.dtype)


def launch(
    x: Tensor, stack: Stack, routes: Routes, out: Tensor, tile: Tile, programs: int | None = None
) -> None:
    weight, experts, outputs, groups = stack.matrix, stack.experts, out.shape[1], len(routes.experts)
    row_tiles = tiles_in_segments(len(x), groups, tile.rows)
    programs = row_tiles * tiles_in(outputs, tile.outputs) if programs is None else programs
    k_tile = layout.K_TILE.value if weight.coding else dense.K_TILE_BYTES // x.element_size()
    multiply_experts[(programs,)](
        x, layout.arguments(weight) if weight.coding else weight.data, weight.bias, out,
        routes.experts, routes.starts, groups, row_tiles, experts.start, experts.stop,
        weight.inputs, outputs, weight.outputs // len(experts), x.stride(0), out.stride(0),
        weight.coding is not None, tile.rows, tile.outputs, k_tile, weight.inputs % k_tile != 0,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=ALL_REGISTERS,
    )  # fmt: skip


@kernel(
    steady=("x", "weight", "bias", "out", "inputs", "outputs", "padded_outputs", "x_stride", "out_stride"),
    early=True,
)
def multiply_experts(
    x: tl.tensor,
    weight: tl.tensor,  # a tuple if it is quantized
    bias: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    starts: tl.tensor,
    groups: tl.tensor,
    row_tiles: tl.tensor,
    first_expert: tl.tensor,
    end_expert: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    padded_outputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    QUANTIZED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    K_TILE: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> None:
    await_inputs()
    row_tile, first_output = own_corner(row_tiles, outputs, 1, OUTPUTS)
    group, start, rows, first_row = segment_of(row_tile, starts, groups, ROWS)
    expert = tl.load(experts + group)
    if (first_row >= rows) | (expert < first_expert) | (expert >= end_expert):
        return
    # The tile's outputs are numbered as in the whole stack, and `out` is shifted to match.
    skipped = (expert - first_expert) * padded_outputs
    (multiply_quantized_tile if QUANTIZED else multiply_tile)(
        x, weight, bias, out - skipped, start + first_row, start + rows, skipped + first_output,
        skipped + outputs, inputs, x_stride, out_stride, ROWS, OUTPUTS, K_TILE, RAGGED_K,
    )  # fmt: skip
