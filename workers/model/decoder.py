"""The transformer, as calls of the kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Batch, KVCache, Matrix, Norm
from sameseed.workers.model.blocks.base import Activations, FeedForward, Mixer
from sameseed.workers.model.spec import ModelSpec


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: Kernels
    dtype: torch.dtype  # of the matrices that are not quantized
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix

    def read(self, batch: Batch, caches: list[KVCache], a: Activations, cache_only: bool = False) -> None:
        """Take the batch through every layer, caching its keys and values.

        With `cache_only` nothing will be predicted, so the rest of the last layer is left out.
        """
        k = self.kernels
        k.embed(batch.tokens, self.embedding, a.stream, self.spec.embedding_scale)
        if self.positions:
            k.embed(batch.positions, self.positions, a.stream, add=True)
        for index, ((mixer, feed_forward), cache) in enumerate(zip(self.layers, caches, strict=True)):
            k.norm(a.stream, mixer.norm, a.normed, add=a.update if index else None)
            mixer.store(k, a, batch, cache)
            if cache_only and index == len(self.layers) - 1:
                return
            mixer.mix(k, a, batch, cache)
            if mixer.post_norm:
                k.norm(a.update, mixer.post_norm, a.update)

            k.norm(a.stream, feed_forward.norm, a.normed, add=a.update)
            feed_forward.apply(k, a)
            if feed_forward.post_norm:
                k.norm(a.update, feed_forward.post_norm, a.update)

    def predict(self, sources: Tensor, a: Activations, logits: Tensor) -> None:
        """After `read`, the logits that follow the chosen tokens of the batch."""
        k, normed = self.kernels, a.normed[: len(sources)]
        k.norm(a.stream, self.final_norm, normed, add=a.update, sources=sources)
        k.matmul(normed, self.head, logits)
        if self.spec.logit_cap:
            k.soft_cap(logits, self.spec.logit_cap)

    @property
    def activation_dtype(self) -> torch.dtype:
        return self.kernels.activation_dtype(self.dtype)

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.kernels.cache_dtype(self.activation_dtype)

    @property
    def layer_matrices(self) -> list[Matrix]:
        return [matrix for layer in self.layers for block in layer for matrix in block.matrices]

    @property
    def weight_bytes(self) -> int:
        matrices = (self.embedding, self.positions, self.head, *self.layer_matrices)
        return sum({id(matrix): matrix.nbytes for matrix in matrices if matrix}.values())

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(layer.mixer.cache_bytes_per_token(self.cache_dtype) for layer in self.layers)

    @property
    def activation_bytes_per_token(self) -> int:
        elements = 2 * self.spec.width + sum(map(sum, self._buffer_widths))
        return 4 * self.spec.width + elements * self.activation_dtype.itemsize

    def new_activations(self, tokens: int) -> Activations:
        def rows(width: int, dtype: torch.dtype = self.activation_dtype) -> Tensor:
            return torch.zeros(tokens, width, dtype=dtype, device=self.kernels.device)

        width = self.spec.width
        buffers = {widths: list(map(rows, widths)) for widths in self._buffer_widths}
        return Activations(rows(width, torch.float32), rows(width), rows(width), buffers)

    def new_caches(self, pages: int) -> list[KVCache]:
        return [layer.mixer.new_cache(self.kernels, pages, self.cache_dtype) for layer in self.layers]

    @property
    def _buffer_widths(self) -> set[tuple[int, ...]]:
        return {block.buffer_widths for layer in self.layers for block in layer}
