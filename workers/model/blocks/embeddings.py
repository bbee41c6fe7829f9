"""The tables that turn a token, and perhaps its position, into the stream."""

from dataclasses import dataclass

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Batch
from sameseed.workers.model.blocks.base import Activations, Embedding
from sameseed.workers.model.table import Table


@dataclass(frozen=True, kw_only=True)
class TokenEmbedding(Embedding):
    table: Table
    scale: float = 1.0

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        self.table.embed(kernels, batch.tokens, a.stream, self.scale)


@dataclass(frozen=True, kw_only=True)
class PositionEmbedding(Embedding):
    table: Table

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        self.table.embed(kernels, batch.positions, a.stream, add=True)
