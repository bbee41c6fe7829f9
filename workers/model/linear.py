"""Linear layers that read the same input, fused as far as their formats allow."""

from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Matrix
from sameseed.kernels.quantized import Weight, format_of, stacked


@dataclass(frozen=True)
class Linear:
    parts: tuple[Matrix, ...]  # their outputs lie side by side

    @classmethod
    def of(cls, kernels: Kernels, weights: list[Weight], biases: list[Tensor]) -> "Linear":
        """`biases` has one for each weight, or none."""
        parts = []
        for _, group in groupby(range(len(weights)), key=lambda index: format_of(weights[index])):
            alike = list(group)
            bias = torch.cat([biases[index] for index in alike]) if biases else None
            parts.append(kernels.pack(stacked([weights[index] for index in alike]), bias))
        return cls(tuple(parts))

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
