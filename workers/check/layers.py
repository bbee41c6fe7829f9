"""Trials of the kernels that treat each token alone."""

from typing import get_args

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import NONE, Activation
from sameseed.workers.check.trial import Trial, batch_of, indexes, moved, unwritten


class EmbedTrial(Trial):
    name = "embed"

    def draw_inputs(self) -> None:
        self.precision = torch.float32
        self.table = self.normal(50, self.shape.width, dtype=self.weights)
        self.ids = self.integers(len(self.table), 2, self.rows)

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        table, out = kernels.pack(self.table), unwritten(kernels, len(rows) + padding, self.shape.width)
        first, second = (batch_of(kernels, ids, rows, padding, 0) for ids in self.ids)
        kernels.embed(first, table, out, scale=1.7)
        kernels.embed(second, table, out, add=True)
        return [out]


class NormTrial(Trial):
    name = "norm"

    def draw_inputs(self) -> None:
        self.x = self.normal(self.rows, self.shape.width) + 0.5
        self.add = self.normal(self.rows, self.shape.width, dtype=self.activations)
        self.rms, self.layer = self.norm(self.shape.width), self.norm(self.shape.width, bias=True)

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        x, add = batch_of(kernels, self.x, rows, padding), batch_of(kernels, self.add, rows, padding)
        summed, gathered = (unwritten(kernels, *x.shape, dtype=self.activations) for _ in range(2))
        kernels.norm(x, moved(self.rms, kernels), summed, add=add)
        kernels.norm(add, moved(self.rms, kernels), add)
        sources = indexes(kernels, rows + [NONE] * padding)
        everything = moved(self.x, kernels), moved(self.layer, kernels)
        kernels.norm(*everything, gathered, add=moved(self.add, kernels), sources=sources)
        return [x, summed, add, gathered]


class ScaleTrial(Trial):
    name = "scale"

    def draw_inputs(self) -> None:
        self.x = self.normal(self.rows, self.shape.width)
        self.add = self.normal(self.rows, self.shape.width, dtype=self.activations)

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        x, add = batch_of(kernels, self.x, rows, padding), batch_of(kernels, self.add, rows, padding)
        summed = unwritten(kernels, *x.shape, dtype=self.activations)
        kernels.scale(x, 0.3, summed, add=add)
        kernels.scale(add, 1.7, add)
        return [x, summed, add]


class MatmulTrial(Trial):
    name = "matmul"

    def draw_inputs(self) -> None:
        width, outputs = self.shape.width, self.shape.outputs
        self.x = self.normal(self.rows, width, dtype=self.activations)
        self.weight = self.normal(outputs, width, dtype=self.weights, scale=width**-0.5)
        self.bias = self.normal(outputs)

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        x = batch_of(kernels, self.x, rows, padding)
        layer = unwritten(kernels, len(x), self.shape.outputs, dtype=self.activations)
        logits = unwritten(kernels, len(x), self.shape.outputs)  # rounding would hide a change of order
        kernels.matmul(x, kernels.pack(self.weight, self.bias), layer)
        kernels.matmul(x, kernels.pack(self.weight), logits)
        return [layer, logits]


class ActivateTrial(Trial):
    name = "activate"

    def draw_inputs(self) -> None:
        self.x = self.normal(self.rows, 2 * self.shape.outputs, dtype=self.activations, scale=4)
        self.x[::3, self.shape.outputs // 2] = -200  # its exponential overflows

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        x = batch_of(kernels, self.x, rows, padding)

        gate, times = x.chunk(2, dim=1)
        results = [unwritten(kernels, *gate.shape, dtype=self.activations) for _ in get_args(Activation)]
        for activation, out in zip(get_args(Activation), results, strict=True):
            kernels.activate(gate, activation, out, times)
        kernels.activate(x, "gelu_tanh", x)
        return [*results, x]


class SoftCapTrial(Trial):
    name = "soft cap"

    def draw_inputs(self) -> None:
        self.precision = torch.float32
        self.logits = self.normal(self.rows, self.shape.vocabulary, scale=20)
        self.logits[:, :2] = torch.tensor([-1e5, 1e5])

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        logits = batch_of(kernels, self.logits, rows, padding)
        kernels.soft_cap(logits, 30.0)
        return [logits]
