"""Experts' linear layers that read the same input, stacked as far as their formats allow."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import STACK_ALIGNMENT, Matrix, Routes, Stack
from sameseed.kernels.quantized import Weight, format_of, rows_of, stacked


@dataclass(frozen=True)
class ExpertLinear:
    stacks: tuple[tuple[Stack, slice], ...]  # each with the columns of the output that it writes

    @classmethod
    def of(cls, kernels: Kernels, weights: list[list[Weight]], biases: list[list[Tensor]]) -> "ExpertLinear":
        """`weights[part][expert]`, where the parts' outputs lie side by side. `biases` is alike, or empty."""
        formats = [list(map(format_of, part)) for part in weights]
        stacks, column = [], 0
        for parts in _runs(formats):
            outputs = sum(weights[part][0].shape[0] for part in parts)
            for experts in _runs(formats[parts.start]):
                weight = _padded_stack(weights[parts.start : parts.stop], experts, outputs)
                bias = _padded_stack(biases[parts.start : parts.stop], experts, outputs) if biases else None
                assert bias is None or isinstance(bias, Tensor)
                stacks.append((Stack(kernels.pack(weight, bias), experts), slice(column, column + outputs)))
            column += outputs
        return cls(tuple(stacks))

    @property
    def parts(self) -> list[Matrix]:
        return [stack.matrix for stack, _ in self.stacks]

    @property
    def inputs(self) -> int:
        return self.parts[0].inputs

    @property
    def outputs(self) -> int:
        return int(self.stacks[-1][1].stop)

    def apply(self, kernels: Kernels, x: Tensor, routes: Routes, out: Tensor) -> None:
        for stack, columns in self.stacks:
            kernels.expert_matmul(x, stack, routes, out[:, columns])


def _runs(items: Sequence[object]) -> Iterator[range]:
    """The indexes of each run of equal items."""
    for _, run in groupby(range(len(items)), key=items.__getitem__):
        first, *rest = run
        yield range(first, first + 1 + len(rest))


def _padded_stack(parts: Sequence[Sequence[Weight]], experts: range, outputs: int) -> Weight:
    """The padding repeats an expert's first row, which suits every format."""
    padding = torch.zeros(-outputs % STACK_ALIGNMENT, dtype=torch.int64)
    pieces: list[Weight] = []
    for expert in experts:
        pieces += [part[expert] for part in parts]
        pieces.append(rows_of(parts[0][expert], padding))
    return stacked(pieces)
