"""A dense MLP, with or without a gate."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Activation, Batch
from sameseed.workers.model.blocks.base import Activations, Buffer, FeedForward
from sameseed.workers.model.linear import ClosingLinear, Linear
from sameseed.workers.model.reader import Reader


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    up: Linear  # the gate's rows come first, if there is one
    activation: Activation
    down: ClosingLinear

    @classmethod
    def load(cls, reader: Reader, name: str, width: int) -> Self:
        spec, parts = reader.spec, {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        up = reader.affines(parts, spec.width, spec.mlp_bias, fused=f"{name}.gate_up_proj")
        return cls(
            up=Linear.of(reader.kernels, [layer.part(reader.shard) for layer in up]),
            activation=spec.activation,
            down=reader.closing(reader.affine(f"{name}.down_proj", spec.width, width, spec.mlp_bias)),
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return Buffer("up", self.up.outputs), Buffer("activated", self.down.inputs)

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        up, activated = a.of(self)
        self.up.apply(kernels, a.normed, up)
        activate(kernels, up, self.activation, activated)
        self.down.apply(kernels, activated, a.update)


def activate(kernels: Kernels, up: Tensor, activation: Activation, out: Tensor) -> None:
    """If `up` is twice as wide as `out`, its first half is the gate."""
    gate, *gated = up.split(out.shape[1], dim=1)
    kernels.activate(gate, activation, out, *gated)
