"""Operations on each element alone: embeddings, activations and the soft cap."""

import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.launch import await_inputs, kernel, tiles_in
from sameseed.kernels.operands import Activation, Matrix

TILE = tl.constexpr(1024)


def embed(ids: Tensor, table: Matrix, out: Tensor, scale: float, add: bool) -> None:
    embed_tile[grid(out)](ids, table.data, out, float(scale), table.inputs, out.stride(0), add)


def activate(x: Tensor, activation: Activation, out: Tensor) -> None:
    gated = x.shape[1] != out.shape[1]
    activate_tile[grid(out)](x, out, out.shape[1], x.stride(0), out.stride(0), activation == "silu", gated)


def soft_cap(logits: Tensor, cap: float) -> None:
    cap_tile[grid(logits)](logits, float(cap), logits.shape[1], logits.stride(0))


def grid(out: Tensor) -> tuple[int, int]:
    return len(out), tiles_in(out.shape[1], TILE.value)


@triton.jit
def own_tile() -> tuple[tl.tensor, tl.tensor]:
    """This program's row and columns. A tile has more elements than threads, so each has one owner."""
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)


@triton.jit
def capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """cap * tanh(x / cap). The interpreter has no tanh."""
    return cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)


@kernel(steady=("table", "out"))
def embed_tile(
    ids: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row, column = own_tile()
    entry = table + tl.load(ids + row).to(tl.int64) * WIDTH
    value = tl.load(entry + column, column < WIDTH).to(tl.float32) * scale
    out += row * OUT_STRIDE + column
    if ADD:
        value += tl.load(out, column < WIDTH).to(tl.float32)
    tl.store(out, value, column < WIDTH)


@kernel(steady=("x", "out"), early=True)
def activate_tile(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SILU: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    await_inputs()
    row, column = own_tile()
    x += row * X_STRIDE + column
    gate = tl.load(x, column < WIDTH).to(tl.float32)
    # Both are gate * sigmoid(z), since (1 + tanh(y)) / 2 = sigmoid(2y). The factor is 2 sqrt(2 / pi).
    z = gate if SILU else 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    value = gate / (1 + tl.exp(-z))
    if GATED:
        value *= tl.load(x + WIDTH, column < WIDTH).to(tl.float32)
    tl.store(out + row * OUT_STRIDE + column, value, column < WIDTH)


@kernel(steady=("logits",))
def cap_tile(logits: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr) -> None:
    row, column = own_tile()
    logits += row * STRIDE + column
    tl.store(logits, capped(tl.load(logits, column < WIDTH), cap), column < WIDTH)
