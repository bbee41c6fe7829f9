"""Linear layers that read the same input, fused as far as their formats allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import AdapterBlocks, LowRank, Matrix
from sameseed.kernels.quantized import Weight, format_of, rows_of, stacked
from sameseed.workers.model.shard import Shard


class Origin(NamedTuple):
    """The checkpoint's layer that some outputs come from. Adapters are made for those layers."""

    name: str
    outputs: int
    inputs: int
    rows: Tensor  # which of its outputs


class Affine(NamedTuple):
    """A linear layer on its way from a file to the kernels."""

    weight: Weight
    bias: Tensor | None
    origin: Origin

    @staticmethod
    def named(name: str, weight: Weight, bias: Tensor | None) -> "Affine":
        outputs, inputs = weight.shape
        return Affine(weight, bias, Origin(name, outputs, inputs, torch.arange(outputs, device="cpu")))

    def rows(self, index: Tensor | slice) -> "Affine":
        bias = None if self.bias is None else self.bias[index]
        return Affine(rows_of(self.weight, index), bias, self.origin._replace(rows=self.origin.rows[index]))

    def split(self, sizes: Sequence[int]) -> list["Affine"]:
        return [self.rows(slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def heads(self, heads: range, size: int) -> "Affine":
        return self.rows(slice(heads.start * size, heads.stop * size))

    def part(self, shard: Shard) -> "Affine":
        return self.rows(shard.part(self.weight.shape[0]))


@dataclass(frozen=True)
class Linear:
    parts: tuple[Matrix, ...]  # their outputs lie side by side
    origins: tuple[Origin, ...]  # and so do these
    updates: tuple[LowRank, ...] = ()  # one for each origin, in a decoder that runs adapters
    blocks: Callable[[int], AdapterBlocks] | None = None  # those of a step of so many tokens

    @staticmethod
    def of(kernels: Kernels, layers: Sequence[Affine]) -> "Linear":
        """All have a bias, or none."""
        parts = []
        for _, alike in groupby(layers, key=lambda layer: format_of(layer.weight)):
            weights, biases, _ = zip(*alike, strict=True)
            parts.append(kernels.pack(stacked(weights), None if biases[0] is None else torch.cat(biases)))
        return Linear(tuple(parts), tuple(layer.origin for layer in layers))

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    def apply(self, kernels: Kernels, x: Tensor, out: Tensor) -> None:
        outs = out.split([part.outputs for part in self.parts], dim=1) if len(self.parts) > 1 else [out]
        for part, own in zip(self.parts, outs, strict=True):
            kernels.matmul(x, part, own)
        if self.blocks:
            blocks, outs = self.blocks(len(x)), out.split([len(each.rows) for each in self.origins], dim=1)
            for update, own in zip(self.updates, outs, strict=True):
                kernels.adapt(x, update, blocks, own)


@dataclass(frozen=True)
class ClosingLinear(Linear):
    """A block's last layer. It takes this shard's columns of the input, and gives the whole output."""

    shard: Shard = field(kw_only=True)

    @property
    def inputs(self) -> int:
        return self.shard.share(super().inputs)

    def apply(self, kernels: Kernels, x: Tensor, out: Tensor) -> None:
        super().apply(kernels, self.shard.joined(kernels, x, super().inputs), self.shard.columns(out))
        self.shard.complete(kernels, out)
