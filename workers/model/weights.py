"""What the loader asks of a source of weights."""

import math
from typing import Protocol

import torch
from torch import Tensor

from sameseed.kernels.quantized import Weight


class Weights(Protocol):
    dtype: torch.dtype  # of the matrices that are not quantized

    def take(self, name: str, *shape: int) -> Weight:
        """`shape` is that of the dense tensor. A `Quantized` is [outputs, inputs] whatever that is.

        A stack is [experts, outputs, inputs]; quantized, it has the rows of one after those of another.
        """

    def holds(self, name: str) -> bool: ...


def is_transposed(name: str) -> bool:
    """Whether the dense form of this matrix is [inputs, outputs], as in GPT-2's layers."""
    return name.startswith("h.")


class RandomWeights:
    """Weights of any shape, for checks and benchmarks. They keep activations near unit size."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu", seed: int = 0) -> None:
        self.dtype = dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def take(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self._generator, device=self._generator.device)
        if len(shape) == 2:
            return (noise / math.sqrt(shape[1])).to(self.dtype)
        return noise / 10 + name.endswith("weight")

    def holds(self, name: str) -> bool:
        return False
