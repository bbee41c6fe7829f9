"""What blocks load their weights with: named tensors in, the kernels' operands out."""

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Norm
from sameseed.kernels.quantized import Quantized, Weight
from sameseed.workers.model.linear import Linear
from sameseed.workers.model.spec import ModelSpec, Rope
from sameseed.workers.model.weights import Weights


class Reader:
    """A matrix or a norm is named without `.weight`."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, kernels: Kernels, context: int, dtype: torch.dtype
    ) -> None:
        self.spec, self.weights, self.kernels, self.dtype = spec, weights, kernels, dtype
        ropes, device = {layer.rope for layer in spec.layers if layer.rope}, kernels.device
        self.rotations: dict[Rope | None, Tensor] = {
            rope: _rotation(rope, context).to(device) for rope in ropes
        }
        self.query_scales: dict[Rope | None, Tensor] = {
            rope: _query_scales(rope, context).to(device) for rope in ropes if rope.query_growth
        }

    def holds(self, name: str) -> bool:
        return self.weights.holds(f"{name}.weight")

    def fused_if_held(self, fused: str, parts: dict[str, int]) -> dict[str, int]:
        return {fused: sum(parts.values())} if self.holds(fused) else parts

    def discard(self, name: str, *shape: int) -> None:
        if self.weights.holds(name):
            self.weights.take(name, *shape)

    def floats(self, name: str, *shape: int) -> Tensor:
        weight = self.weights.take(name, *shape)
        dense = weight.dequantized().view(shape) if isinstance(weight, Quantized) else weight
        return dense.to(self.kernels.device, torch.float32, copy=True)

    def norm(self, name: str, width: int | None = None) -> Norm:
        width = width or self.spec.width
        bias = self.floats(f"{name}.bias", width) if self.spec.style == "gpt2" else None
        return Norm(self.floats(f"{name}.weight", width) + self.spec.norm_offset, self.spec.norm_eps, bias)

    def matrix(self, name: str, *shape: int) -> Weight:
        """A stack of experts comes as one matrix, with the rows of one after those of another."""
        return self.converted(self.weights.take(f"{name}.weight", *shape))

    def converted(self, weight: Weight) -> Weight:
        return weight if isinstance(weight, Quantized) else weight.to(self.dtype).flatten(0, -2)

    def linear(self, parts: dict[str, int], inputs: int, biased: bool = False) -> Linear:
        """`parts` has each matrix's outputs."""
        return Linear.of(self.kernels, *self.weights_and_biases(parts, inputs, biased))

    def weights_and_biases(
        self, parts: dict[str, int], inputs: int, biased: bool
    ) -> tuple[list[Weight], list[Tensor]]:
        weights = [self.matrix(name, outputs, inputs) for name, outputs in parts.items()]
        return weights, [self.floats(f"{name}.bias", outputs) for name, outputs in parts.items() if biased]


def _rotation(rope: Rope, context: int) -> Tensor:
    # The angles are rounded to float32 as in training. Their cosines in float64 round alike on any machine.
    angles = torch.outer(torch.arange(context).float(), torch.tensor(rope.frequencies)).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale).float()


def _query_scales(rope: Rope, context: int) -> Tensor:
    periods = torch.arange(context) // rope.growth_period
    return (1 + rope.query_growth * periods.double().log1p()).float()
