"""Softmax attention over KV pages."""

from dataclasses import dataclass

import torch

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Attention, Batch, KVCache
from sameseed.workers.model.blocks.base import Activations, Mixer
from sameseed.workers.model.linear import Linear


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Mixer):
    qkv: Linear
    attention: Attention
    out: Linear

    @property
    def buffer_widths(self) -> tuple[int, ...]:
        return self.qkv.outputs, self.out.inputs

    def new_cache(self, kernels: Kernels, pages: int, dtype: torch.dtype) -> KVCache:
        return kernels.kv_cache(pages, self.attention.kv_heads, self.attention.head_size, dtype)

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.attention.kv_heads * self.attention.head_size * dtype.itemsize

    def store(self, kernels: Kernels, a: Activations, batch: Batch, cache: KVCache) -> None:
        qkv, _ = a.buffers[self.buffer_widths]
        self.qkv.apply(kernels, a.normed, qkv)
        kernels.rotate_and_store(qkv, self.attention, batch, cache)

    def mix(self, kernels: Kernels, a: Activations, batch: Batch, cache: KVCache) -> None:
        qkv, attended = a.buffers[self.buffer_widths]
        kernels.attend(qkv, self.attention, batch, cache, attended)
        self.out.apply(kernels, attended, a.update)
