"""What blocks load their weights with: named tensors in, the kernels' operands out."""

from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Norm
from sameseed.kernels.quantized import Quantized, Weight, rows_of
from sameseed.workers.model.linear import Affine, ClosingLinear, Linear
from sameseed.workers.model.shard import Shard
from sameseed.workers.model.spec import ModelSpec, Rope
from sameseed.workers.model.table import Table
from sameseed.workers.model.weights import Weights

_tables: WeakValueDictionary[object, Tensor] = WeakValueDictionary()


class Reader:
    """A matrix or a norm is named without `.weight`."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        context: int,
        dtype: torch.dtype,
        shard: Shard,
    ) -> None:
        self.spec, self.weights, self.kernels, self.dtype, self.shard = spec, weights, kernels, dtype, shard
        ropes, device = {layer.rope for layer in spec.layers if layer.rope}, kernels.device
        self.rotations: dict[Rope | None, Tensor] = {
            rope: _shared(_rotation, rope, context, device) for rope in ropes
        }
        self.query_scales: dict[Rope | None, Tensor] = {
            rope: _shared(_query_scales, rope, context, device) for rope in ropes if rope.query_growth
        }

    def holds(self, name: str) -> bool:
        return self.weights.holds(f"{name}.weight")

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

    def affine(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Affine:
        weight = self.matrix(name, outputs, inputs)
        return Affine.named(name, weight, self.floats(f"{name}.bias", outputs) if biased else None)

    def affines(self, parts: dict[str, int], inputs: int, biased: bool, fused: str = "") -> list[Affine]:
        """`parts` has each one's outputs. A checkpoint may hold them as one matrix, named `fused`."""
        if fused and self.holds(fused):
            return self.affine(fused, sum(parts.values()), inputs, biased).split(list(parts.values()))
        return [self.affine(name, outputs, inputs, biased) for name, outputs in parts.items()]

    def linear(self, parts: dict[str, int], inputs: int, biased: bool = False) -> Linear:
        """A small layer, which every shard has whole."""
        return Linear.of(self.kernels, self.affines(parts, inputs, biased))

    def closing(self, layer: Affine) -> ClosingLinear:
        own = Linear.of(self.kernels, [layer.part(self.shard)])
        return ClosingLinear(own.parts, own.origins, shard=self.shard)

    def table(self, weight: Weight) -> Table:
        entries = weight.shape[0]
        own = self.converted(rows_of(weight, self.shard.part(entries)))
        return Table(self.kernels.pack(own), entries, self.shard)


def _shared(make: Callable[[Rope, int], Tensor], rope: Rope, context: int, device: torch.device) -> Tensor:
    """A layer that is loaded again gets the table that the others hold, and not one more copy."""
    if (table := _tables.get(key := (make, rope, context, device))) is None:
        table = _tables[key] = make(rope, context).to(device)
    return table


def _rotation(rope: Rope, context: int) -> Tensor:
    # The angles are rounded to float32 as in training. Their cosines in float64 round alike on any machine.
    angles = torch.outer(torch.arange(context).float(), torch.tensor(rope.frequencies)).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale).float()


def _query_scales(rope: Rope, context: int) -> Tensor:
    periods = torch.arange(context) // rope.growth_period
    return (1 + rope.query_growth * periods.double().log1p()).float()
