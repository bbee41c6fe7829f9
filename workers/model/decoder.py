"""The transformer, as calls of the kernels."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Attention, Batch, KVCache, Matrix, Norm
from sameseed.workers.model.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    out: Matrix
    out_norm: Norm | None = None
    mlp_norm: Norm
    up: Matrix  # with the gate, if there is one
    down: Matrix
    down_norm: Norm | None = None


@dataclass(frozen=True)
class Activations:
    """Buffers with a row for each token. Every layer and every step reuses them."""

    stream: Tensor  # the residual, in float32
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    up: Tensor
    activated: Tensor
    update: Tensor  # what the latest block adds to the stream. The next norm adds it, saving a pass.

    def first(self, tokens: int) -> Self:
        return type(self)(*(getattr(self, field.name)[:tokens] for field in fields(self)))


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: Kernels
    dtype: torch.dtype  # of the matrices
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
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            k.norm(a.stream, layer.attention_norm, a.normed, add=a.update if index else None)
            k.matmul(a.normed, layer.qkv, a.qkv)
            k.rotate_and_store(a.qkv, layer.attention, batch, cache)
            if cache_only and layer is self.layers[-1]:
                return
            k.attend(a.qkv, layer.attention, batch, cache, a.attended)
            k.matmul(a.attended, layer.out, a.update)
            if layer.out_norm:
                k.norm(a.update, layer.out_norm, a.update)

            k.norm(a.stream, layer.mlp_norm, a.normed, add=a.update)
            k.matmul(a.normed, layer.up, a.up)
            k.activate(a.up, self.spec.activation, a.activated)
            k.matmul(a.activated, layer.down, a.update)
            if layer.down_norm:
                k.norm(a.update, layer.down_norm, a.update)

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
    def weight_bytes(self) -> int:
        layers = [matrix for layer in self.layers for matrix in (layer.qkv, layer.out, layer.up, layer.down)]
        matrices = {
            id(matrix): matrix for matrix in (self.embedding, self.positions, self.head, *layers) if matrix
        }
        return sum(matrix.data.nbytes for matrix in matrices.values())

    def new_activations(self, tokens: int) -> Activations:
        def rows(width: int, dtype: torch.dtype = self.activation_dtype) -> Tensor:
            return torch.zeros(tokens, width, dtype=dtype, device=self.kernels.device)

        spec = self.spec
        return Activations(
            stream=rows(spec.width, torch.float32),
            normed=rows(spec.width),
            qkv=rows(spec.qkv_width),
            attended=rows(spec.heads * spec.head_size),
            up=rows(spec.up_width),
            activated=rows(spec.mlp_width),
            update=rows(spec.width),
        )

    def new_caches(self, pages: int) -> list[KVCache]:
        spec = self.spec
        return [
            self.kernels.kv_cache(pages, spec.kv_heads, spec.head_size, self.activation_dtype)
            for _ in self.layers
        ]
