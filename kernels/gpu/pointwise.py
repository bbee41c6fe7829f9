"""Operations on each element alone: embeddings, scaling, activations and the soft cap."""

import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import SWIGLU_ALPHA, SWIGLU_LIMIT
from sameseed.kernels.gpu.launch import await_inputs, kernel, stride_of, tiles_in
from sameseed.kernels.operands import Activation, Matrix

TILE = tl.constexpr(1024)


def embed(ids: Tensor, table: Matrix, out: Tensor, scale: float, add: bool) -> None:
    embed_tile[grid(out)](ids, table.data, out, float(scale), table.inputs, out.stride(0), add)


def scale(x: Tensor, factor: float, out: Tensor, add: Tensor | None) -> None:
    scale_tile[grid(out)](x, add, out, float(factor), out.shape[1], *map(stride_of, (x, add, out)))


def activate(x: Tensor, activation: Activation, out: Tensor, times: Tensor | None) -> None:
    activate_tile[grid(out)](x, times, out, activation, out.shape[1], *map(stride_of, (x, times, out)))


def soft_cap(logits: Tensor, cap: float) -> None:
    cap_tile[grid(logits)](logits, float(cap), logits.shape[1], logits.stride(0))


def grid(out: Tensor) -> tuple[int, int]:
    return len(out), tiles_in(out.shape[1], TILE.value)


@triton.jit
def own_tile() -> tuple[tl.tensor, tl.tensor]:
    """This program's row and columns. A tile has more elements than threads, so each has one owner."""
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)


@triton.jit
def times_sigmoid(x: tl.tensor, z: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-z))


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


@kernel(steady=("x", "add", "out"), early=True)
def scale_tile(
    x: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ADD_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    row, column = own_tile()
    x += row * X_STRIDE + column
    value = tl.load(x, column < WIDTH).to(tl.float32)
    if add is not None:
        value += tl.load(add + row * ADD_STRIDE + column, column < WIDTH).to(tl.float32)
        tl.store(x, value, column < WIDTH)
    tl.store(out + row * OUT_STRIDE + column, value * factor, column < WIDTH)


@kernel(steady=("x", "times", "out"), early=True)
def activate_tile(
    x: tl.tensor,
    times: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    TIMES_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    row, column = own_tile()
    gate = tl.load(x + row * X_STRIDE + column, column < WIDTH).to(tl.float32)
    factor = 1.0
    if times is not None:
        factor = tl.load(times + row * TIMES_STRIDE + column, column < WIDTH).to(tl.float32)
    if ACTIVATION == "silu":
        value = times_sigmoid(gate, gate)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 = sigmoid(2y), and the constant is 2 sqrt(2 / pi)
        value = times_sigmoid(gate, 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == "sigmoid":
        value = times_sigmoid(1.0, gate)
    else:
        gate = tl.minimum(gate, SWIGLU_LIMIT, tl.PropagateNan.ALL)
        value = times_sigmoid(gate, gate * SWIGLU_ALPHA)
        factor = tl.clamp(factor, -SWIGLU_LIMIT, SWIGLU_LIMIT, tl.PropagateNan.ALL) + 1
    tl.store(out + row * OUT_STRIDE + column, value * factor, column < WIDTH)


@kernel(steady=("logits",))
def cap_tile(logits: tl.tensor, cap: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr) -> None:
    row, column = own_tile()
    logits += row * STRIDE + column
    tl.store(logits, capped(tl.load(logits, column < WIDTH), cap), column < WIDTH)
