"""The product with a quantized matrix. Each output is one chain of sums along K, whichever tile it falls in.

It is computed as weight @ x.T, since Hopper's tensor cores take only their left operand from registers.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from sameseed.kernels.gpu.launch import ALL_REGISTERS, Card, await_inputs, is_hopper, kernel
from sameseed.kernels.gpu.matmul import FEWEST_STAGES, Tile, own_corner, traits
from sameseed.kernels.gpu.quantized.instructions import await_multiplies
from sameseed.kernels.gpu.quantized.layout import K_TILE, arguments, coding_of
from sameseed.kernels.gpu.quantized.unpack import cells_in_tile, weights_at
from sameseed.kernels.operands import Matrix

# Largest first. Four warps take 64 outputs: the fewest that keep Hopper on one kind of instruction.
# There, no weight is unpacked by two warps of a program.
TENSOR_CORE_TILES = (
    Tile(256, 128, 8, 3),
    Tile(128, 128, 8, 4),
    Tile(64, 128, 8, 4),
    Tile(32, 64, 4, 6),
    Tile(16, 64, 4, 6),
)
FLOAT32_TILES = (Tile(16, 32, 4, 3),)


class QuantizedMatmul:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._tiles: dict[tuple[object, ...], tuple[Tile, ...]] = {}

    def __call__(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        x = in_order_of(weight, x)
        if (use := (form_of(weight), traits(x), traits(out))) not in self._tiles:
            # The first step, whatever its size, compiles and loads the tiles of all later ones.
            self._tiles[use] = tiles_for(self._card, x.dtype, weight)
            for tile in self._tiles[use]:
                launch(x, weight, out, tile, programs=0)
        launch(x, weight, out, choose(self._tiles[use], len(x), weight.outputs, self._card))


def in_order_of(weight: Matrix, x: Tensor) -> Tensor:
    order = weight.coding.order if weight.coding else None
    return x if order is None else x.index_select(1, order)


def form_of(weight: Matrix) -> tuple[object, ...]:
    """What of a matrix Triton compiles for."""
    plain = weight.inputs, weight.outputs, weight.data.dtype, weight.bias is None
    if (coding := weight.coding) is None:
        return plain
    return *plain, coding.table, len(coding.scale), *((grid.span, grid.values.dtype) for grid in coding.grids)


def tiles_for(card: Card, dtype: torch.dtype, weight: Matrix) -> tuple[Tile, ...]:
    row_bytes = K_TILE.value * dtype.itemsize
    grid_bytes = sum(cells_in_tile(grid.span) * grid.values.itemsize for grid in coding_of(weight).grids)
    # Without tensor cores the unpacked weights pass through shared memory, and Blackwell's may too.
    unpacked_bytes = row_bytes if dtype == torch.float32 or card.architecture.startswith("sm_10") else 0

    def shortened(tile: Tile) -> Tile:
        stage = tile.rows * row_bytes + tile.outputs * (weight.data.shape[2] + grid_bytes)
        room = (card.shared_memory - tile.outputs * unpacked_bytes) // stage
        return replace(tile, stages=min(tile.stages, room))

    tiles = FLOAT32_TILES if dtype == torch.float32 else TENSOR_CORE_TILES
    return tuple(tile for tile in map(shortened, tiles) if tile.stages >= FEWEST_STAGES)


def choose(tiles: tuple[Tile, ...], rows: int, outputs: int, card: Card) -> Tile:
    """The largest tile that the rows fill more than half, and that still occupies most of the card."""
    for tile in tiles:
        if 2 * rows > tile.rows and tile.programs(rows, outputs) >= 0.7 * card.processors:
            return tile
    return tiles[-1]


def launch(x: Tensor, weight: Matrix, out: Tensor, tile: Tile, programs: int | None = None) -> None:
    """The columns of `x` are in the order of the codes."""
    programs = tile.programs(len(x), weight.outputs) if programs is None else programs
    multiply_quantized[(programs,)](
        x, arguments(weight), weight.bias, out, len(x), weight.inputs, weight.outputs,
        x.stride(0), out.stride(0), tile.rows, tile.outputs, weight.inputs % K_TILE.value != 0,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=ALL_REGISTERS,
    )  # fmt: skip


@triton.constexpr_function
def takes_fours() -> bool:
    """Whether Triton gives a thread four inputs in a row, as it does for Ampere's kind of tensor core."""
    return triton.knobs.runtime.interpret or not cuda_capability_geq(9) or cuda_capability_geq(12)


@triton.jit
def in_fours(tile: tl.tensor) -> tl.tensor:
    """Brings each thread's pairs of inputs together by twos, so that nothing moves between threads."""
    return tile.reshape(tile.shape[0], K_TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(tile.shape)


@kernel(steady=("x", "weight", "bias", "out", "inputs", "outputs", "x_stride", "out_stride"), early=True)
def multiply_quantized(
    x: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> None:
    await_inputs()
    first_row, first_output = own_corner(rows, outputs, ROWS, OUTPUTS)
    multiply_quantized_tile(
        x, weight, bias, out, first_row, rows, first_output, outputs, inputs, x_stride, out_stride,
        ROWS, OUTPUTS, K_TILE, RAGGED_K,
    )  # fmt: skip


@triton.jit
def multiply_quantized_tile(
    x: tl.tensor,
    weight: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_output: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    K_TILE: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> None:
    """Takes the arguments of `multiply_tile`. `K_TILE` must be the layout's."""
    row = (first_row + tl.arange(0, ROWS))[None, :]
    output = (first_output + tl.arange(0, OUTPUTS))[:, None]

    k = tl.arange(0, K_TILE)[:, None]
    x += row.to(tl.int64) * x_stride + k
    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    tl.assume(inputs > 0)  # or each multiply waits for the one before
    for start in range(0, inputs, K_TILE):
        in_x = row < rows
        if RAGGED_K:
            in_x &= k < inputs - start
        weights = weights_at(*weight, inputs, outputs, first_output, start, OUTPUTS, x.dtype.element_ty)
        columns = tl.load(x + start, in_x, 0)
        if takes_fours() and x.dtype.element_ty != tl.float32:
            weights, columns = in_fours(weights), in_fours(columns.T).T
        total = tl.dot(weights, columns, total, input_precision="ieee")
        if is_hopper():
            # Or they run on into the next round, whose unpacking overwrites the registers that they read.
            await_multiplies()

    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0)
    tl.store(out + row.to(tl.int64) * out_stride + output, total, (row < rows) & (output < outputs))
