"""The kernels in plain torch: the definition of each result, for tests and `sameseed check`.

torch's sums depend on the batch, so these never serve.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import (
    CONVOLUTION_TOKENS,
    NONE,
    PAGE_TOKENS,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AdapterBlocks,
    Attention,
    Batch,
    Commits,
    DeltaRule,
    KVCache,
    LowRank,
    Matrix,
    Norm,
    Router,
    Routes,
    Rows,
    Samples,
    SlotTables,
    Stack,
    StateCache,
    StateMoves,
    Watermark,
)
from sameseed.kernels.quantized import Quantized, Weight
from sameseed.kernels.reference import experts
from sameseed.kernels.reference.delta_rule import delta_rule
from sameseed.kernels.reference.sampler import sample_row
from sameseed.kernels.rounding import Rounding, largest_cached, rounded_to_bfloat16, rounded_to_int8

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "clamped_swiglu": lambda x: (gate := x.clamp(max=SWIGLU_LIMIT)) * torch.sigmoid(SWIGLU_ALPHA * gate),
}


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

    def state_cache(self, cells: int, rule: DeltaRule) -> StateCache:
        return StateCache(
            torch.empty(cells, CONVOLUTION_TOKENS - 1, rule.channels, device=self.device),
            torch.empty(cells, rule.value_heads, rule.key_size, rule.value_size, device=self.device),
        )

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

    def scale(self, x: Tensor, factor: float, out: Tensor, add: Tensor | None = None) -> None:
        if add is not None:
            x += add
        out.copy_(x.float() * factor)

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        data = weight.data
        if self.rounding == "bfloat16":
            x, data = rounded_to_bfloat16(x), rounded_to_bfloat16(data)
        elif self.rounding == "int8" and weight.coding:
            order = torch.arange(weight.inputs) if weight.coding.order is None else weight.coding.order
            x, data = rounded_to_int8(x[:, order]), data[:, order]
        out.copy_(functional.linear(x.float(), data.float(), weight.bias))

    def adapt(self, x: Tensor, update: LowRank, blocks: AdapterBlocks, out: Tensor) -> None:
        for adapter, block in zip(blocks.adapters.tolist(), blocks.rows, strict=True):
            if adapter != NONE:
                rank, rows = update.ranks[adapter], block[block != NONE]
                a, b = update.a[adapter, :rank].float(), update.b[adapter, :rank].float()
                out[rows] = (out[rows] + update.scales[adapter] * (x[rows].float() @ a.T @ b)).to(out.dtype)

    def activate(self, x: Tensor, activation: Activation, out: Tensor, times: Tensor | None = None) -> None:
        factor = torch.ones(()) if times is None else times.float()
        if activation == "clamped_swiglu":
            factor = factor.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
        out.copy_(_ACTIVATIONS[activation](x.float()) * factor)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.copy_(cap * torch.tanh(logits / cap))

    def rotate_and_store(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
        queries, keys, values = split_heads(qkv, attention)
        queries.copy_(rotated(queries.float(), attention.query_norm, attention.rotation, batch.positions))
        keys = rotated(keys.float(), attention.key_norm, attention.rotation, batch.positions)
        if attention.query_scales is not None:
            queries *= attention.query_scales[batch.positions, None, None]
        if not keys.numel():
            return
        if attention.value_norm:
            values = normalized(values.float(), attention.value_norm)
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
            values[pages.repeat_interleave(PAGE_TOKENS)[:length] == NONE] = 0
            out[start:end] = attended(queries[start:end], keys, values, positions, attention).flatten(1)

    def delta_rule(
        self, x: Tensor, rule: DeltaRule, moves: StateMoves, cache: StateCache, out: Tensor
    ) -> None:
        delta_rule(x, rule, moves, cache, out)

    def dispatch(
        self, x: Tensor, logits: Tensor, router: Router, tokens: Tensor, routes: Routes, out: Tensor
    ) -> None:
        experts.dispatch(x, logits[: int(tokens)], router, routes, out)

    def expert_matmul(self, x: Tensor, stack: Stack, routes: Routes, out: Tensor) -> None:
        whole, starts = stack.matrix, routes.starts.tolist()
        for expert, start, end in zip(routes.experts.tolist(), starts, starts[1:], strict=False):
            if expert in stack.experts:
                first = stack.experts.index(expert) * whole.outputs // len(stack.experts)
                own = slice(first, first + out.shape[1])
                bias = None if whole.bias is None else whole.bias[own]
                self.matmul(x[start:end], replace(whole, data=whole.data[own], bias=bias), out[start:end])

    def combine(
        self, x: Tensor, routes: Routes, out: Tensor, shared: Tensor | None = None, gate: Tensor | None = None
    ) -> None:
        experts.combine(x, routes, out, shared, gate)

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
    heads = qkv.unflatten(1, (-1, attention.head_size))
    return heads[:, : attention.heads], *heads[:, attention.heads :].tensor_split(2, dim=1)


def rotated(heads: Tensor, norm: Norm | None, rotation: Tensor | None, positions: Tensor) -> Tensor:
    if norm is not None:
        heads = normalized(heads, norm)
    if rotation is None:
        return heads
    cos, sin = rotation[positions, None].chunk(2, dim=-1)
    low, high, unturned = heads.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unturned], dim=-1)


def attended(
    queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, attention: Attention
) -> Tensor:
    group = attention.heads // attention.kv_heads
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(group, dim=1)) * attention.scale
    if attention.soft_cap:
        scores = attention.soft_cap * torch.tanh(scores / attention.soft_cap)
    age = positions[:, None] - torch.arange(len(keys), device=keys.device)
    scores = scores.masked_fill((age < 0) | (age >= (attention.window or len(keys))), -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(queries), 1)], dim=2)
    weights = scores.softmax(dim=-1)[..., : len(keys)]
    return torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(group, dim=1))
