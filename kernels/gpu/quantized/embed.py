"""Rows of a quantized embedding table."""

import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.launch import kernel, tiles_in
from sameseed.kernels.gpu.quantized.layout import BLOCK, K_TILE, arguments, coding_of
from sameseed.kernels.gpu.quantized.unpack import weights_at
from sameseed.kernels.operands import Matrix


def embed_codes(ids: Tensor, table: Matrix, out: Tensor, scale: float, add: bool) -> None:
    embed_quantized[len(out), tiles_in(table.inputs, K_TILE.value)](
        ids, arguments(table), coding_of(table).order, out, float(scale),
        table.inputs, table.outputs, out.stride(0), add,
    )  # fmt: skip


@kernel(steady=("table", "order", "out", "width", "entries", "out_stride"))
def embed_quantized(
    ids: tl.tensor,
    table: tl.tuple,
    order: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    entries: tl.tensor,
    out_stride: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    """Unpacks the whole block that an id is in, and keeps its row. Each element has one owner."""
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * K_TILE
    entry = tl.load(ids + row)
    value = weights_at(*table, width, entries, entry // BLOCK * BLOCK, start, BLOCK, tl.float32) * scale
    column = (start + tl.arange(0, K_TILE))[None, :]
    kept = (tl.arange(0, BLOCK)[:, None] == entry % BLOCK) & (column < width)
    if order is not None:
        column = tl.load(order + column, column < width, 0)
    out += row * out_stride + column.broadcast_to(BLOCK, K_TILE)
    if ADD:
        value += tl.load(out, kept).to(tl.float32)
    tl.store(out, value, kept)
