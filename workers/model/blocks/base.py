"""What the decoder asks of a block."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Batch, KVCache, Matrix, Norm, StateCache, StateMoves
from sameseed.workers.model.expert_linear import ExpertLinear
from sameseed.workers.model.linear import Linear
from sameseed.workers.model.table import Table

Cache = TypeVar("Cache", KVCache, StateCache)


@dataclass(frozen=True)
class Inputs:
    """A step's tokens, and where their sequences keep what they know of earlier ones."""

    batches: dict[int, Batch]  # by window. They differ only in their pages.
    moves: StateMoves | None = None

    @property
    def batch(self) -> Batch:
        return next(iter(self.batches.values()))


class Buffer(NamedTuple):
    """Room for a row of each token. Blocks that ask for equal buffers get the same one."""

    name: str
    width: int
    dtype: torch.dtype | None = None  # by default that of the activations


@dataclass(frozen=True)
class Activations:
    """Buffers with a row for each token. Every layer and every step reuses them."""

    stream: Tensor  # the residual, in float32
    normed: Tensor  # a block's input
    update: Tensor  # a block's output. The next norm adds it to the stream, which saves a pass.
    buffers: dict[Buffer, Tensor]

    def first(self, tokens: int) -> "Activations":
        buffers = {buffer: rows[:tokens] for buffer, rows in self.buffers.items()}
        return Activations(self.stream[:tokens], self.normed[:tokens], self.update[:tokens], buffers)

    def of(self, part: "Part") -> list[Tensor]:
        return [self.buffers[buffer] for buffer in part.buffers]


@dataclass(frozen=True, kw_only=True)
class Part:
    """Anything with weights. A field may be another part."""

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return ()

    @property
    def with_parts(self) -> list["Part"]:
        return [self, *(part for own in self._values if isinstance(own, Part) for part in own.with_parts)]

    @property
    def matrices(self) -> list[Matrix]:
        """Its own, not those of its parts."""
        linears = [value for value in self._values if isinstance(value, Linear | ExpertLinear)]
        tables = [value.matrix for value in self._values if isinstance(value, Table)]
        return tables + [matrix for linear in linears for matrix in linear.parts]

    @property
    def _values(self) -> list[object]:
        return [getattr(self, field.name) for field in fields(self)]


class Embedding(Part, ABC):
    @abstractmethod
    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        """Runs before the layers."""


@dataclass(frozen=True, kw_only=True)
class Block(Part):
    """Reads `Activations.normed` and writes `Activations.update`. The decoder applies both norms."""

    norm: Norm | None = None
    post_norm: Norm | None = None


class FeedForward(Block, ABC):
    @abstractmethod
    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None: ...


class Mixer(Block, ABC, Generic[Cache]):
    @property
    @abstractmethod
    def window(self) -> int | None:
        """That of its KV pages, with 0 for full attention; or None if it has a state instead."""

    @abstractmethod
    def new_cache(self, kernels: Kernels, size: int, dtype: torch.dtype) -> Cache:
        """`size` counts pages or states."""

    @abstractmethod
    def cache_bytes(self, dtype: torch.dtype) -> int:
        """Of one page, or of one state."""

    @abstractmethod
    def store(self, kernels: Kernels, a: Activations, inputs: Inputs, cache: Cache) -> None:
        """Cache what later tokens need of these."""

    @abstractmethod
    def mix(self, kernels: Kernels, a: Activations, inputs: Inputs, cache: Cache) -> None:
        """After `store`, compute the block's output."""
