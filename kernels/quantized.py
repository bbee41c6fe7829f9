"""The one form of a quantized matrix. Every file format is read into it without loss.

    weight[output, input] = value of codes[output, input] * scale + offset

in float32, with the product rounded before the sum. The scale and the offset are each the product of one
or two grids. Two grids keep the files' own compact scales, whose product would need float32 for each group.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

NARROW_SPAN, WIDE_SPAN = 16, 32


@dataclass(frozen=True)
class Grid:
    """A number for each group of `span` consecutive inputs of each output."""

    values: Tensor  # float16, bfloat16 or float32 [outputs, ceil(inputs / span)]
    span: int  # 16, a multiple of 32, or at least the number of inputs


@dataclass(frozen=True, kw_only=True)
class Coding:
    """All of a quantized matrix but its codes."""

    table: tuple[int, ...] = ()  # the values of 4-bit codes: 16 integers that fit int8. Empty for 8 bits.
    scale: tuple[Grid, ...]
    offset: tuple[Grid, ...] = ()
    order: Tensor | None = None  # int32 [inputs]: column i of the codes multiplies the input order[i]

    @property
    def grids(self) -> tuple[Grid, ...]:
        return self.scale + self.offset

    def with_values(self, change: Callable[[Tensor], Tensor]) -> "Coding":
        """A copy in which each grid's values are changed."""

        def changed(grids: tuple[Grid, ...]) -> tuple[Grid, ...]:
            return tuple(Grid(change(grid.values), grid.span) for grid in grids)

        return replace(self, scale=changed(self.scale), offset=changed(self.offset))


@dataclass(frozen=True)
class Quantized:
    """A matrix on its way from a file to `Kernels.pack`, with a byte for each code."""

    codes: Tensor  # [outputs, inputs]: uint8 indexes into the table, or int8 or float8_e4m3fn values
    coding: Coding

    def __post_init__(self) -> None:
        outputs, inputs = self.shape
        for grid in self.coding.grids:
            if grid.span != NARROW_SPAN and grid.span % WIDE_SPAN and grid.span < inputs:
                raise ValueError(f"its groups have {grid.span} weights, and must have 16 or a multiple of 32")
            if grid.values.shape != (expected := (outputs, -(-inputs // grid.span))):
                raise ValueError(f"its scales have the shape {tuple(grid.values.shape)}, not {expected}")

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def is_integer(self) -> bool:
        return not self.codes.is_floating_point()

    def rows(self, index: Tensor | slice) -> "Quantized":
        return Quantized(self.codes[index], self.coding.with_values(lambda values: values[index]))

    def values(self) -> Tensor:
        table = torch.tensor(self.coding.table, dtype=torch.float32, device=self.codes.device)
        return table[self.codes.int()] if self.coding.table else self.codes.float()

    def expanded(self, grids: Sequence[Grid]) -> Tensor:
        """The product of some grids, with a column for each input."""
        inputs = torch.arange(self.shape[1], device=self.codes.device)
        return reduce(torch.mul, (grid.values.float()[:, inputs // grid.span] for grid in grids))

    def dequantized(self) -> Tensor:
        """In float32, with the columns in the order of the inputs."""
        weight = self.values() * self.expanded(self.coding.scale)
        if self.coding.offset:
            weight += self.expanded(self.coding.offset)
        return weight if self.coding.order is None else weight[:, self.coding.order.argsort()]


Weight = Tensor | Quantized


def rows_of(weight: Weight, index: Tensor | slice) -> Weight:
    return weight[index] if isinstance(weight, Tensor) else weight.rows(index)


def format_of(weight: Weight) -> object:
    """Matrices with equal formats can be stacked."""
    if isinstance(weight, Tensor):
        return weight.dtype
    coding = weight.coding
    grids = [[(grid.span, grid.values.dtype) for grid in grids] for grids in (coding.scale, coding.offset)]
    return weight.codes.dtype, coding.table, grids, None if coding.order is None else coding.order.tolist()


def stacked(weights: Sequence[Any]) -> Weight:
    """One matrix with the outputs of several that have the same format."""
    first: Weight = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(list(weights))
    grids = zip(*([grid.values for grid in weight.coding.grids] for weight in weights), strict=True)
    coding = first.coding.with_values(lambda _: torch.cat(next(grids)))
    return Quantized(torch.cat([weight.codes for weight in weights]), coding)


def same_weights(first: Weight, second: Weight) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor) and first.equal(second)
    grids = zip(first.coding.grids, second.coding.grids, strict=False)
    return (
        format_of(first) == format_of(second)
        and first.codes.view(torch.uint8).equal(second.codes.view(torch.uint8))
        and all(one.values.equal(other.values) for one, other in grids)
    )
