"""The matrix product. Each output is one chain of sums along K, whichever tile it falls in."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.launch import ALL_REGISTERS, Card, await_inputs, kernel, tiles_in
from sameseed.kernels.operands import Matrix

K_TILE_BYTES = 128
BAND = tl.constexpr(8)  # row tiles that cross the weight together, and so share it in the L2 cache


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    warps: int
    stages: int  # K tiles in flight

    def programs(self, rows: int, outputs: int) -> int:
        return tiles_in(rows, self.rows) * tiles_in(outputs, self.outputs)


# Largest first. Below 64 rows, Hopper would switch to another tensor-core instruction. The small tiles
# wait on memory, and so run further ahead.
TENSOR_CORE_TILES = (
    Tile(128, 256, 8, 4),
    Tile(128, 128, 8, 4),
    Tile(128, 64, 4, 6),
    Tile(64, 128, 4, 6),
    Tile(64, 64, 4, 6),
    Tile(64, 32, 4, 8),
)
FLOAT32_TILES = (Tile(64, 64, 8, 3), Tile(16, 32, 4, 3))
FEWEST_STAGES = 3


class Matmul:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._compiled: set[tuple[object, ...]] = set()

    def __call__(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        tiles = tiles_for(self._card, x.dtype)
        use = (weight.data.shape, weight.bias is None, traits(x), traits(out))
        if use not in self._compiled:
            # The first step, whatever its size, compiles and loads the tiles of all later ones.
            for tile in tiles:
                launch(x, weight, out, tile, programs=0)
            self._compiled.add(use)
        tile = choose(tiles, len(x), weight.outputs, self._card)
        launch(x, weight, out, tile)


def traits(buffer: Tensor) -> tuple[object, ...]:
    """What of a buffer Triton compiles for. A slice of columns may start at any address."""
    return buffer.dtype, buffer.stride(0), buffer.data_ptr() % 16


def tiles_for(card: Card, dtype: torch.dtype) -> tuple[Tile, ...]:
    def shortened(tile: Tile) -> Tile:
        room = card.shared_memory // ((tile.rows + tile.outputs) * K_TILE_BYTES)
        return Tile(tile.rows, tile.outputs, tile.warps, min(tile.stages, room))

    tiles = FLOAT32_TILES if dtype == torch.float32 else TENSOR_CORE_TILES
    return tuple(tile for tile in map(shortened, tiles) if tile.stages >= FEWEST_STAGES)


def choose(tiles: tuple[Tile, ...], rows: int, outputs: int, card: Card) -> Tile:
    """The largest tile that adds no empty rows to a small batch and still occupies most of the card."""
    smallest = tiles[-1]
    for tile in tiles:
        if (tile.rows == smallest.rows or rows > smallest.rows) and (
            tile.programs(rows, outputs) >= 0.7 * card.processors
        ):
            return tile
    return smallest


def launch(x: Tensor, weight: Matrix, out: Tensor, tile: Tile, programs: int | None = None) -> None:
    programs = tile.programs(len(x), weight.outputs) if programs is None else programs
    k_tile = K_TILE_BYTES // x.element_size()
    multiply[(programs,)](
        x, weight.data, weight.bias, out, len(x), weight.inputs, weight.outputs, x.stride(0), out.stride(0),
        tile.rows, tile.outputs, k_tile, weight.inputs % k_tile != 0,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=ALL_REGISTERS,
    )  # fmt: skip


@triton.jit
def own_corner(
    rows: tl.tensor, outputs: tl.tensor, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and the first output of this program's tile."""
    band_programs = BAND * ((outputs + OUTPUTS - 1) // OUTPUTS)
    band_start = tl.program_id(0) // band_programs * BAND
    band_height = tl.minimum((rows + ROWS - 1) // ROWS - band_start, BAND)
    in_band = tl.program_id(0) % band_programs
    return (band_start + in_band % band_height) * ROWS, in_band // band_height * OUTPUTS


@kernel(steady=("x", "weight", "bias", "out", "inputs", "outputs", "x_stride", "out_stride"), early=True)
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    K_TILE: tl.constexpr,
    RAGGED_K: tl.constexpr,
) -> None:
    await_inputs()
    first_row, first_output = own_corner(rows, outputs, ROWS, OUTPUTS)
    multiply_tile(
        x, weight, bias, out, first_row, rows, first_output, outputs, inputs, x_stride, out_stride,
        ROWS, OUTPUTS, K_TILE, RAGGED_K,
    )  # fmt: skip


@triton.jit
def multiply_tile(
    x: tl.tensor,
    weight: tl.tensor,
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
    """Nothing is read or written from row `rows` or output `outputs` on."""
    tl.assume(inputs > 0)  # or Triton 3.6 makes the largest tile wait for each multiply
    row = (first_row + tl.arange(0, ROWS))[:, None]
    output = (first_output + tl.arange(0, OUTPUTS))[None, :]

    k = tl.arange(0, K_TILE)
    x += row.to(tl.int64) * x_stride + k[None, :]
    weight += output.to(tl.int64) * inputs + k[:, None]
    total = tl.full((ROWS, OUTPUTS), 0, tl.float32)
    for start in range(0, inputs, K_TILE):
        in_x, in_weight = row < rows, output < outputs
        if RAGGED_K:
            in_x &= k[None, :] < inputs - start
            in_weight &= k[:, None] < inputs - start
        total = tl.dot(tl.load(x, in_x, 0), tl.load(weight, in_weight, 0), total, input_precision="ieee")
        x += K_TILE
        weight += K_TILE

    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0)
    tl.store(out + row.to(tl.int64) * out_stride + output, total, (row < rows) & (output < outputs))
