"""A trial is a set of random inputs for one kernel. Any of its rows can be run, on any kernel set."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Norm

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class TrialShape:
    rows: int  # of the largest batch
    width: int
    outputs: int  # of the matrix product and the activation
    heads: int
    kv_heads: int
    head_size: int
    context: int  # of the longest sequence
    vocabulary: int

    @classmethod
    def ragged(cls, seed: int, rows: int = 40, context: int = 150) -> "TrialShape":
        """A small shape whose sizes are multiples of no tile."""
        pick = random.Random(seed)
        kv_heads = pick.randint(1, 3)
        return cls(
            rows=pick.randint(rows // 2 + 1, rows),
            width=pick.randint(3, 200),
            outputs=pick.randint(1, 300),
            heads=kv_heads * pick.choice([1, 2, 3, 4, 7]),
            kv_heads=kv_heads,
            head_size=pick.choice([2, 10, 32, 64, 80, 128, 256]),
            context=pick.randint(context // 2 + 1, context),
            vocabulary=pick.randint(21, 700),
        )


class Trial(ABC):
    name: str

    def __init__(self, shape: TrialShape, weights: torch.dtype, activations: torch.dtype, seed: int) -> None:
        self.shape, self.weights, self.activations = shape, weights, activations
        self.rows = shape.rows
        self.precision = activations  # the coarsest type that a result passes through
        self.pick = random.Random(f"{self.name} {seed}")
        self.generator = torch.Generator().manual_seed(self.pick.getrandbits(63))
        self.draw_inputs()

    @abstractmethod
    def draw_inputs(self) -> None: ...

    @abstractmethod
    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        """Run these rows, then padding, as one batch. Each result has a row for each row of the batch."""

    def precision_on(self, kernels: Kernels) -> torch.dtype:
        return self.precision

    def normal(self, *size: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
        return (torch.randn(size, generator=self.generator) * scale).to(dtype)

    def integers(self, below: int, *size: int) -> Tensor:
        return torch.randint(below, size, generator=self.generator, dtype=torch.int32)

    def norm(self, width: int, bias: bool = False) -> Norm:
        return Norm(1 + self.normal(width, scale=0.3), 1e-3, self.normal(width) if bias else None)


def batch_of(kernels: Kernels, x: Tensor, rows: list[int], padding: int, filler: float = torch.nan) -> Tensor:
    """A copy of some rows on the device. The default padding corrupts any result that reads it."""
    return torch.cat([x[rows], x.new_full((padding, *x.shape[1:]), filler)]).to(kernels.device)


def unwritten(kernels: Kernels, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full(size, torch.nan if dtype.is_floating_point else -7, dtype=dtype, device=kernels.device)


def indexes(kernels: Kernels, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def moved(operand: T, kernels: Kernels) -> T:
    """A copy of an operand, with all its tensors on the device."""
    value: Any = operand
    if isinstance(value, Tensor):
        value = value.to(kernels.device, copy=True)
    elif hasattr(value, "__dataclass_fields__"):
        value = replace(value, **{f.name: moved(getattr(value, f.name), kernels) for f in fields(value)})
    result: T = value
    return result
