"""A dense MLP, with or without a gate."""

from dataclasses import dataclass

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Activation, Matrix
from sameseed.workers.model.blocks.base import Activations, FeedForward


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    up: Matrix  # the gate's rows come first, if there is one
    activation: Activation
    down: Matrix

    @property
    def buffer_widths(self) -> tuple[int, ...]:
        return self.up.outputs, self.down.inputs

    def apply(self, kernels: Kernels, a: Activations) -> None:
        up, activated = a.buffers[self.buffer_widths]
        kernels.matmul(a.normed, self.up, up)
        kernels.activate(up, self.activation, activated)
        kernels.matmul(activated, self.down, a.update)
