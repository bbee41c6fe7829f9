"""A dense MLP, with or without a gate."""

from dataclasses import dataclass

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Activation
from sameseed.workers.model.blocks.base import Activations, FeedForward
from sameseed.workers.model.linear import Linear


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    up: Linear  # the gate's rows come first, if there is one
    activation: Activation
    down: Linear

    @property
    def buffer_widths(self) -> tuple[int, ...]:
        return self.up.outputs, self.down.inputs

    def apply(self, kernels: Kernels, a: Activations) -> None:
        up, activated = a.buffers[self.buffer_widths]
        self.up.apply(kernels, a.normed, up)
        kernels.activate(up, self.activation, activated)
        self.down.apply(kernels, activated, a.update)
