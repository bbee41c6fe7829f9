"""What the decoder asks of a block."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Batch, KVCache, Matrix, Norm
from sameseed.workers.model.linear import Linear


@dataclass(frozen=True)
class Activations:
    """Buffers with a row for each token. Every layer and every step reuses them."""

    stream: Tensor  # the residual, in float32
    normed: Tensor  # a block's input
    update: Tensor  # a block's output. The next norm adds it to the stream, which saves a pass.
    buffers: dict[tuple[int, ...], list[Tensor]]  # the blocks' own, by `Block.buffer_widths`

    def first(self, tokens: int) -> "Activations":
        buffers = {widths: [buffer[:tokens] for buffer in own] for widths, own in self.buffers.items()}
        return Activations(self.stream[:tokens], self.normed[:tokens], self.update[:tokens], buffers)


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """Reads `Activations.normed` and writes `Activations.update`. The decoder applies both norms."""

    norm: Norm
    post_norm: Norm | None = None

    @property
    @abstractmethod
    def buffer_widths(self) -> tuple[int, ...]: ...

    @property
    def matrices(self) -> list[Matrix]:
        values = (getattr(self, field.name) for field in fields(self))
        return [part for value in values if isinstance(value, Linear) for part in value.parts]


class Mixer(Block):
    @abstractmethod
    def new_cache(self, kernels: Kernels, pages: int, dtype: torch.dtype) -> KVCache: ...

    @abstractmethod
    def cache_bytes_per_token(self, dtype: torch.dtype) -> int: ...

    @abstractmethod
    def store(self, kernels: Kernels, a: Activations, batch: Batch, cache: KVCache) -> None:
        """Cache what later tokens need of the batch."""

    @abstractmethod
    def mix(self, kernels: Kernels, a: Activations, batch: Batch, cache: KVCache) -> None:
        """After `store`, compute the block's output."""


class FeedForward(Block):
    @abstractmethod
    def apply(self, kernels: Kernels, a: Activations) -> None: ...
