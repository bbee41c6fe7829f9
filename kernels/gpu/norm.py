"""The residual sum and its norm. One program takes one row, so its sums never see the batch."""

import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import NONE
from sameseed.kernels.gpu.launch import await_inputs, kernel, power_of_two, stride_of
from sameseed.kernels.operands import Norm


def normalize(x: Tensor, norm: Norm, out: Tensor, add: Tensor | None, sources: Tensor | None) -> None:
    width = x.shape[1]
    normalize_row[(len(out),)](
        x, add, sources, norm.weight, norm.bias, out, norm.eps,
        width, power_of_two(width), x.stride(0), stride_of(add), out.stride(0),
    )  # fmt: skip


@kernel(steady=("x", "add", "weight", "bias", "out"), warps=8, early=True)
def normalize_row(
    x: tl.tensor,
    add: tl.tensor,
    sources: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ADD_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    source = row if sources is None else tl.load(sources + row).to(tl.int64)
    if source == NONE:
        return
    column = tl.arange(0, TILE)
    inside = column < WIDTH
    x += source * X_STRIDE + column
    value = tl.load(x, inside, 0).to(tl.float32)
    tl.debug_barrier()  # several warps hold each element of a narrow row: all must read before one writes
    if add is not None:
        value += tl.load(add + source * ADD_STRIDE + column, inside, 0).to(tl.float32)
        tl.store(x, value, inside)

    if bias is not None:
        value = tl.where(inside, value - tl.sum(value) / WIDTH, 0)
    value = value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * tl.load(weight + column, inside, 0)
    if bias is not None:
        value += tl.load(bias + column, inside, 0)
    tl.store(out + row * OUT_STRIDE + column, value, inside)
