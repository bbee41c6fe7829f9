"""The transformer, as calls of the kernels."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Matrix, Norm
from sameseed.workers.model.blocks.base import (
    Activations,
    Block,
    Buffer,
    Embedding,
    FeedForward,
    Inputs,
    Mixer,
    Part,
)
from sameseed.workers.model.shard import Shard
from sameseed.workers.model.spec import ModelSpec
from sameseed.workers.model.table import Table


class Layer(NamedTuple):
    mixer: Mixer[Any]
    feed_forwards: list[FeedForward]
    scale: float = 1.0  # multiplies the stream at the layer's end
    cache_of: int | None = None  # the earlier layer whose cache it reads, if it has none


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: Kernels
    dtype: torch.dtype  # of the matrices that are not quantized
    embeddings: list[Embedding]
    layers: list[Layer]
    final_norm: Norm
    head: Table

    def read(self, inputs: Inputs, caches: list[Any], a: Activations, cache_only: bool = False) -> None:
        """Take a step's tokens through every layer, caching what later tokens need of them.

        With `cache_only` nothing will be predicted, so whatever follows the last cache is left out.
        """
        k, batch = self.kernels, inputs.batch
        last_cache = max(index for index, layer in enumerate(self.layers) if layer.cache_of is None)
        for embedding in self.embeddings:
            embedding.apply(k, a, batch)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            self._enter(layer.mixer, a, add=a.update if index else None)
            layer.mixer.store(k, a, inputs, cache)
            if cache_only and index == last_cache:
                return
            layer.mixer.mix(k, a, inputs, cache)
            self._leave(layer.mixer, a)
            for block in layer.feed_forwards:
                self._enter(block, a, add=a.update)
                block.apply(k, a, batch)
                self._leave(block, a)
            if layer.scale != 1:
                k.scale(a.stream, layer.scale, a.stream)
                k.scale(a.update, layer.scale, a.update)

    def _enter(self, block: Block, a: Activations, add: Tensor | None) -> None:
        if block.norm:
            self.kernels.norm(a.stream, block.norm, a.normed, add)
        else:
            self.kernels.scale(a.stream, 1.0, a.normed, add)

    def _leave(self, block: Block, a: Activations) -> None:
        if block.post_norm:
            self.kernels.norm(a.update, block.post_norm, a.update)
        if self.spec.residual_scale != 1:
            self.kernels.scale(a.update, self.spec.residual_scale, a.update)

    def predict(self, sources: Tensor, a: Activations, logits: Tensor) -> None:
        """After `read`, the logits that follow the chosen tokens of the batch."""
        k, normed = self.kernels, a.normed[: len(sources)]
        k.norm(a.stream, self.final_norm, normed, add=a.update, sources=sources)
        if self.spec.logit_divisor != 1:
            k.scale(normed, 1 / self.spec.logit_divisor, normed)
        self.head.score(k, normed, logits)
        if self.spec.logit_cap:
            k.soft_cap(logits, self.spec.logit_cap)

    @property
    def shard(self) -> Shard:
        return self.head.shard

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.kernels.activation_dtype(self.dtype)

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.kernels.cache_dtype(self.activation_dtype)

    @property
    def layer_parts(self) -> list[Part]:
        blocks = (block for layer in self.layers for block in (layer.mixer, *layer.feed_forwards))
        return [part for block in blocks for part in block.with_parts]

    @property
    def layer_matrices(self) -> list[Matrix]:
        return [matrix for part in self.layer_parts for matrix in part.matrices]

    @property
    def weight_bytes(self) -> int:
        matrices = [matrix for part in (*self.embeddings, *self.layer_parts) for matrix in part.matrices]
        return sum({id(matrix): matrix.nbytes for matrix in (*matrices, self.head.matrix)}.values())

    @property
    def cache_bytes(self) -> dict[int | None, int]:
        """What a page takes in all the layers that have its window, and under None what a state takes."""
        totals: Counter[int | None] = Counter()
        for layer in self.layers:
            if layer.cache_of is None:
                totals[layer.mixer.window] += layer.mixer.cache_bytes(self.cache_dtype)
        return dict(totals)

    @property
    def activation_bytes_per_token(self) -> int:
        dtype = self.activation_dtype
        own = sum(buffer.width * (buffer.dtype or dtype).itemsize for buffer in self._buffers)
        return self.spec.width * (4 + 2 * dtype.itemsize) + own

    def new_activations(self, tokens: int) -> Activations:
        def rows(width: int, dtype: torch.dtype | None = None) -> Tensor:
            return torch.zeros(
                tokens, width, dtype=dtype or self.activation_dtype, device=self.kernels.device
            )

        width, buffers = self.spec.width, {each: rows(each.width, each.dtype) for each in self._buffers}
        return Activations(rows(width, torch.float32), rows(width), rows(width), buffers)

    def new_caches(self, size_of: Callable[[int | None], int]) -> list[Any]:
        """One for each layer. `size_of` counts the pages or states, for a key of `cache_bytes`."""
        caches: list[Any] = []
        for mixer, _, _, cache_of in self.layers:
            if cache_of is None:
                caches.append(mixer.new_cache(self.kernels, size_of(mixer.window), self.cache_dtype))
            else:
                caches.append(caches[cache_of])
        return caches

    @property
    def _buffers(self) -> set[Buffer]:
        return {buffer for part in (*self.embeddings, *self.layer_parts) for buffer in part.buffers}
