"""The tables that turn a token, and perhaps its position, into the stream."""

from dataclasses import dataclass

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Batch, Matrix
from sameseed.workers.model.blocks.base import Activations, Embedding


@dataclass(frozen=True, kw_only=True)
class TokenEmbedding(Embedding):
    table: Matrix
    scale: float = 1.0

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        kernels.embed(batch.tokens, self.table, a.stream, self.scale)


@dataclass(frozen=True, kw_only=True)
class PositionEmbedding(Embedding):
    table: Matrix

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        kernels.embed(batch.positions, self.table, a.stream, add=True)
