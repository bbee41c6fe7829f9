"""A trial of adapters' updates: several ranks, one that leaves the layer alone, and rows with none."""

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import ADAPTER_BLOCK, AdapterBlocks, LowRank
from sameseed.workers.check.trial import Trial, batch_of, indexes, moved
from sameseed.workers.running.adapter_blocks import in_blocks

RANKS = (1, 21, 0, 16)


class AdapterTrial(Trial):
    name = "adapters"

    def draw_inputs(self) -> None:
        shape, room, dtype = self.shape, max(RANKS) + 2, self.activations
        self.x = self.normal(self.rows, shape.width, dtype=dtype)
        self.before = self.normal(self.rows, shape.outputs)  # rounding would hide a change of order
        a = self.normal(len(RANKS), room, shape.width, dtype=dtype, scale=shape.width**-0.5)
        b = self.normal(len(RANKS), room, shape.outputs, dtype=dtype)
        for adapter, rank in enumerate(RANKS):
            a[adapter, rank:] = b[adapter, rank:] = torch.nan
        self.update = LowRank(
            a, b, torch.tensor(RANKS, dtype=torch.int32), 1 + self.normal(len(RANKS), scale=0.2)
        )
        self.adapters = [1, *self.pick.choices([None, 0, 1, 1, 1, 1, 2, 3], k=self.rows - 1)]

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        x, out = batch_of(kernels, self.x, rows, padding), batch_of(kernels, self.before, rows, padding)
        adapters, ordered = in_blocks([(self.adapters[row], 1) for row in rows], len(x), len(RANKS))
        blocks = AdapterBlocks(indexes(kernels, adapters), indexes(kernels, ordered).view(-1, ADAPTER_BLOCK))
        kernels.adapt(x, moved(self.update, kernels), blocks, out)
        return [out]
