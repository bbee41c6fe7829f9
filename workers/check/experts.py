"""Trials of routing, the experts' matmul and the weighted sum, which share one order of rows."""

from dataclasses import replace

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Router, Routes
from sameseed.kernels.quantized import Coding, Grid, Quantized, Weight
from sameseed.workers.check.trial import Trial, batch_of, indexes, moved, unwritten
from sameseed.workers.model.expert_linear import ExpertLinear

EXPERTS, CHOSEN = 19, 3


class ExpertsTrial(Trial):
    name = "experts"

    def draw_inputs(self) -> None:
        shape = self.shape = replace(
            self.shape, width=min(self.shape.width, 300), outputs=min(self.shape.outputs, 100)
        )
        self.x = self.normal(self.rows, shape.width, dtype=self.activations)
        self.shared = self.normal(self.rows, shape.outputs, dtype=self.activations)
        self.logits = self.normal(self.rows, EXPERTS + 1, scale=3).round() / 2  # so that many are tied
        self.logits[:, 4] += 2  # one expert is crowded
        self.matrices = [self.draw_matrix(expert) for expert in range(EXPERTS)]
        self.biases = list(self.normal(EXPERTS, shape.outputs))
        self.scales = 1 + self.normal(EXPERTS, scale=0.2)

    def draw_matrix(self, expert: int) -> Weight:
        width = self.shape.width
        return self.normal(self.shape.outputs, width, dtype=self.weights, scale=width**-0.5)

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        x, shared = batch_of(kernels, self.x, rows, padding), batch_of(kernels, self.shared, rows, padding)
        logits, gate = batch_of(kernels, self.logits, rows, padding).split(EXPERTS, dim=1)
        linear, copies = ExpertLinear.of(kernels, [self.matrices], [self.biases]), len(x) * CHOSEN

        def mixed(router: Router, out: Tensor, *shared_and_gate: Tensor) -> Tensor:
            routes = _unwritten_routes(kernels, len(x))
            spread = unwritten(kernels, copies, self.shape.width, dtype=self.activations)
            products = unwritten(kernels, copies, self.shape.outputs)  # rounding would hide a change of order
            kernels.dispatch(x, logits, moved(router, kernels), indexes(kernels, [len(rows)]), routes, spread)
            linear.apply(kernels, spread, routes, products)
            kernels.combine(products, routes, out, *shared_and_gate)
            return out

        return [
            mixed(Router(renormalized=False), unwritten(kernels, *shared.shape)),
            mixed(Router(renormalized=True, expert_scales=self.scales), shared, shared, gate),
        ]


class QuantizedExpertsTrial(ExpertsTrial):
    """The last experts have their inputs in another order, which makes them a stack of their own."""

    name = "quantized experts"

    def draw_matrix(self, expert: int) -> Weight:
        outputs, width = self.shape.outputs, self.shape.width
        scale = Grid(self.normal(outputs, -(-width // 32), dtype=torch.float16, scale=0.02), 32)
        order = torch.arange(width).flip(0).int() if expert >= EXPERTS - 5 else None
        coding = Coding(table=tuple(range(-8, 8)), scale=(scale,), order=order)
        return Quantized(self.integers(16, outputs, width).to(torch.uint8), coding)


def _unwritten_routes(kernels: Kernels, tokens: int) -> Routes:
    groups, whole = min(EXPERTS, tokens * CHOSEN), torch.int32
    return Routes(
        places=unwritten(kernels, tokens, CHOSEN, dtype=whole),
        weights=unwritten(kernels, tokens, CHOSEN),
        experts=unwritten(kernels, groups, dtype=whole),
        starts=unwritten(kernels, groups + 1, dtype=whole),
    )
