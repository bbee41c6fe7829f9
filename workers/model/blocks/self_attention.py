"""Softmax attention over KV pages."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import PAGE_TOKENS, Attention, KVCache, Norm
from sameseed.workers.model.blocks.base import Activations, Buffer, Inputs, Mixer
from sameseed.workers.model.linear import Affine, ClosingLinear, Linear
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.spec import LayerSpec


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Mixer[KVCache]):
    qkv: Linear  # only queries, if the cache is another layer's
    attention: Attention
    out: ClosingLinear
    gated: bool = False  # `qkv` ends with a gate for each output of the attention

    @classmethod
    def load(cls, reader: Reader, name: str, layer: LayerSpec) -> Self:
        spec = reader.spec
        size, kv_heads = layer.head_size or spec.head_size, layer.kv_heads or spec.kv_heads
        qkv = Linear.of(reader.kernels, _projections(reader, name, layer, size, kv_heads))
        keyed, shard = layer.cache_of is None, reader.shard
        unweighted = Norm(torch.ones(size, device=reader.kernels.device), spec.norm_eps)
        attention = Attention(
            heads=shard.share(spec.heads),
            kv_heads=shard.share(kv_heads),
            unsharded=(spec.heads, kv_heads),
            head_size=size,
            scale=spec.attention_scale,
            window=layer.window,
            soft_cap=spec.attention_cap,
            rotation=reader.rotations.get(layer.rope),
            query_scales=reader.query_scales.get(layer.rope),
            query_norm=reader.norm(f"{name}.q_norm", size) if spec.head_norms else None,
            key_norm=reader.norm(f"{name}.k_norm", size) if spec.head_norms and keyed else None,
            value_norm=unweighted if spec.value_norm else None,
            sinks=reader.floats(f"{name}.sinks", spec.heads)[shard.part(spec.heads)] if spec.sinks else None,
        )
        out = reader.closing(reader.affine(f"{name}.o_proj", spec.width, spec.heads * size, spec.out_bias))
        return cls(qkv=qkv, attention=attention, out=out, gated=spec.attention_gate)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return Buffer("qkv", self.qkv.outputs), Buffer("attended", self.out.inputs)

    @property
    def window(self) -> int:
        return self.attention.window

    def new_cache(self, kernels: Kernels, size: int, dtype: torch.dtype) -> KVCache:
        return kernels.kv_cache(size, self.attention.kv_heads, self.attention.head_size, dtype)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        return 2 * PAGE_TOKENS * self.attention.kv_heads * self.attention.head_size * dtype.itemsize

    def store(self, kernels: Kernels, a: Activations, inputs: Inputs, cache: KVCache) -> None:
        projected, _ = a.of(self)
        self.qkv.apply(kernels, a.normed, projected)
        kernels.rotate_and_store(self._heads(projected), self.attention, inputs.batches[self.window], cache)

    def mix(self, kernels: Kernels, a: Activations, inputs: Inputs, cache: KVCache) -> None:
        projected, attended = a.of(self)
        kernels.attend(self._heads(projected), self.attention, inputs.batches[self.window], cache, attended)
        if self.gated:
            kernels.activate(projected[:, -self.out.inputs :], "sigmoid", attended, times=attended)
        self.out.apply(kernels, attended, a.update)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected[:, : -self.out.inputs] if self.gated else projected


def _projections(reader: Reader, name: str, layer: LayerSpec, size: int, kv_heads: int) -> list[Affine]:
    """This shard's heads of them."""
    spec = reader.spec
    queries, keys = spec.heads * size * (1 + spec.attention_gate), kv_heads * size
    parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
    if layer.values_are_keys:
        del parts[f"{name}.v_proj"]
    if layer.cache_of is not None:  # some checkpoints store what such a layer never uses
        for unused in (f"{name}.k_proj", f"{name}.v_proj"):
            reader.discard(f"{unused}.weight", keys, spec.width)
            parts.pop(unused, None)
        reader.discard(f"{name}.k_norm.weight", size)
    query, *cached = reader.affines(parts, spec.width, spec.qkv_bias, fused=f"{name}.qkv_proj")
    query = query.part(reader.shard)
    cached = [each.heads(reader.shard.heads(kv_heads), size) for each in cached] * (1 + layer.values_are_keys)
    if not spec.attention_gate:
        return [query, *cached]
    own, gates = torch.arange(query.weight.shape[0]).view(-1, 2, size).transpose(0, 1).flatten(1)
    return [query.rows(own), *cached, query.rows(gates)]
