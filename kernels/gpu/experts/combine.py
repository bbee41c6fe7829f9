"""The weighted sum of a token's experts, best first, and then of the shared expert."""

import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import NONE
from sameseed.kernels.gpu.launch import await_inputs, kernel, stride_of
from sameseed.kernels.gpu.pointwise import grid, own_tile, times_sigmoid
from sameseed.kernels.operands import Routes


def combine(x: Tensor, routes: Routes, out: Tensor, shared: Tensor | None, gate: Tensor | None) -> None:
    operands = x, routes.places, routes.weights, shared, gate, out
    combine_tile[grid(out)](*operands, routes.places.shape[1], out.shape[1], *map(stride_of, operands))


@kernel(steady=("x", "shared", "out"), early=True)
def combine_tile(
    x: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PLACES_STRIDE: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    SHARED_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    token, column = own_tile()
    places += token * PLACES_STRIDE
    if tl.load(places) == NONE:
        return
    total = tl.full(column.shape, 0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        row = tl.load(x + tl.load(places + rank).to(tl.int64) * X_STRIDE + column, column < WIDTH)
        total += row.to(tl.float32) * tl.load(weights + token * WEIGHTS_STRIDE + rank)
    if shared is not None:
        common = tl.load(shared + token * SHARED_STRIDE + column, column < WIDTH).to(tl.float32)
        total += common if gate is None else times_sigmoid(common, tl.load(gate + token * GATE_STRIDE))
    tl.store(out + token * OUT_STRIDE + column, total, column < WIDTH)
