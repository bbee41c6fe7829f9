"""A matrix with a row for each token of the vocabulary: an embedding table, an output head, or both."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Matrix
from sameseed.workers.model.shard import Shard


@dataclass(frozen=True)
class Table:
    matrix: Matrix  # this shard's part of the rows
    entries: int  # on all shards
    shard: Shard

    def embed(
        self, kernels: Kernels, ids: Tensor, out: Tensor, scale: float = 1.0, add: bool = False
    ) -> None:
        own = partial(kernels.embed, table=self.matrix, out=out, scale=scale, add=add)
        self.shard.look_up(kernels, ids, self.entries, own, out)

    def score(self, kernels: Kernels, x: Tensor, logits: Tensor) -> None:
        kernels.matmul(x, self.matrix, self.shard.columns(logits))
        self.shard.complete(kernels, logits)
