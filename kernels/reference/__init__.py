"""The kernels in plain torch: the definition of each result, for tests and `sameseed check`.

torch's sums depend on the batch, so these never serve.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import (
    NONE,
    PAGE_TOKENS,
    Activation,
    Attention,
    Batch,
    Commits,
    KVCache,
    Matrix,
    Norm,
    Rows,
    Samples,
    SlotTables,
    Watermark,
)
from sameseed.kernels.quantized import Quantized, Weight
from sameseed.kernels.reference.sampler import sample_row
from sameseed.kernels.rounding import Rounding, largest_cached, rounded_to_bfloat16, rounded_to_int8


class ReferenceKernels(Kernels):
    arithmetic = "reference"

    def __init__(self, device: str = "cpu", rounding: Rounding = "float32") -> None:
        self.device, self.rounding = torch.device(device), rounding

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """A quantized weight is decoded here. It keeps its coding only if int8 inputs apply to it."""
        outputs, inputs = weight.shape
        if isinstance(weight, Quantized):
            return Matrix(
                weight.dequantized(), outputs, inputs, bias, weight.coding if weight.is_integer else None
            )
        return Matrix(
            rounded_to_bfloat16(weight) if self.rounding == "bfloat16" else weight, outputs, inputs, bias
        )

    def kv_cache(self, pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache:
        keys, values = torch.empty(
            2, pages, PAGE_TOKENS, kv_heads, head_size, dtype=dtype, device=self.device
        )
        return KVCache(keys, values)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, scale: float = 1.0, add: bool = False) -> None:
        rows = table.data[ids].float() * scale
        out.copy_(out + rows if add else rows)

    def norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, sources: Tensor | None = None
    ) -> None:
        if sources is None:
            sources = torch.arange(len(x), device=x.device)
        real = sources != NONE
        chosen = sources[real]
        if add is not None:
            x[chosen] += add[chosen]
        out[real] = normalized(x[chosen].float(), norm).to(out.dtype)

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        data = weight.data
        if self.rounding == "bfloat16":
            x, data = rounded_to_bfloat16(x), rounded_to_bfloat16(data)
        elif self.rounding == "int8" and weight.coding:
            order = torch.arange(weight.inputs) if weight.coding.order is None else weight.coding.order
            x, data = rounded_to_int8(x[:, order]), data[:, order]
        out.copy_(functional.linear(x.float(), data.float(), weight.bias))

    def activate(self, x: Tensor, activation: Activation, out: Tensor) -> None:
        gate, *up = x.float().split(out.shape[1], dim=1)
        gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
        out.copy_(gate * up[0] if up else gate)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.copy_(cap * torch.tanh(logits / cap))

    def rotate_and_store(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
        queries, keys, values = split_heads(qkv, attention)
        queries.copy_(rotated(queries.float(), attention.query_norm, attention.rotation, batch.positions))
        keys = rotated(keys.float(), attention.key_norm, attention.rotation, batch.positions)
        real = batch.places != NONE
        largest = largest_cached(cache.keys.dtype)
        for pages, new in ((cache.keys, keys), (cache.values, values)):
            pages.flatten(0, 1)[batch.places[real]] = new[real].clamp(-largest, largest).to(pages.dtype)

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache, out: Tensor) -> None:
        queries = split_heads(qkv, attention)[0].float()
        starts = batch.token_starts.tolist()
        for start, end, first_page in zip(starts, starts[1:], batch.page_starts.tolist(), strict=False):
            if start == end:
                continue
            positions = batch.positions[start:end]
            length = int(positions[-1]) + 1
            pages = batch.pages[first_page : first_page + -(-length // PAGE_TOKENS)]
            keys, values = (part[pages].flatten(0, 1)[:length].float() for part in (cache.keys, cache.values))
            out[start:end] = attended(queries[start:end], keys, values, positions, attention).flatten(1)

    def commit(self, commits: Commits, tables: SlotTables) -> None:
        real = commits.slots != NONE
        slots, tokens = commits.slots[real], commits.tokens[real]
        tables.history[slots, commits.indexes[real]] = tokens
        tables.counts.index_put_((slots, tokens), torch.ones_like(tokens), accumulate=True)

    def sample(
        self, logits: Tensor, rows: Rows, tables: SlotTables, watermark: Watermark | None, out: Samples
    ) -> None:
        for row, slot in enumerate(rows.slots.tolist()):
            if slot != NONE:
                sample_row(logits[row], rows, row, tables, watermark, out)


def normalized(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)


def split_heads(qkv: Tensor, attention: Attention) -> tuple[Tensor, ...]:
    heads = qkv.view(len(qkv), -1, attention.head_size)
    return tuple(heads.split([attention.heads, attention.kv_heads, attention.kv_heads], dim=1))


def rotated(heads: Tensor, norm: Norm | None, rotation: Tensor | None, positions: Tensor) -> Tensor:
    if norm is not None:
        heads = normalized(heads, norm)
    if rotation is None:
        return heads
    cos, sin = rotation[positions, None].chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def attended(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, attention: Attention
) -> Tensor:
    group = attention.heads // attention.kv_heads
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(group, dim=1)) * attention.scale
    if attention.soft_cap:
        scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
    age = positions[:, None] - torch.arange(len(keys), device=keys.device)
    scores = scores.masked_fill((age < 0) | (age >= (attention.window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1), values.repeat_interleave(group, dim=1))
