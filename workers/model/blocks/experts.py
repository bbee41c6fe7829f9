"""A mixture of experts: each token takes a few of many small MLPs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Activation, Batch, Router, Routes
from sameseed.kernels.quantized import rows_of
from sameseed.workers.model.blocks.base import Activations, Buffer, FeedForward
from sameseed.workers.model.blocks.mlp import Mlp, activate
from sameseed.workers.model.expert_linear import ExpertLinear
from sameseed.workers.model.linear import Linear
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.spec import ExpertsSpec


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    spec: ExpertsSpec
    scores: Linear  # a logit for each expert, then perhaps one for the shared expert's gate
    router: Router
    up: ExpertLinear  # the gate's rows come first
    activation: Activation
    down: ExpertLinear
    shared: Mlp | None

    @classmethod
    def load(cls, reader: Reader, name: str, spec: ExpertsSpec) -> Self:
        model, experts = reader.spec, f"{name}.experts"
        scores = {f"{name}.gate": spec.count} | (
            {f"{name}.shared_expert_gate": 1} if spec.shared_gate else {}
        )
        up = {"gate_proj": spec.width, "up_proj": spec.width}
        if reader.holds(f"{experts}.gate_up_proj") or reader.holds(f"{experts}.0.gate_up_proj"):
            up = {"gate_up_proj": 2 * spec.width}
        return cls(
            spec=spec,
            scores=reader.linear(scores, model.width, model.mlp_bias),
            router=Router(spec.renormalized),
            up=_expert_linear(reader, experts, spec.count, up, model.width),
            activation=model.activation,
            down=_expert_linear(reader, experts, spec.count, {"down_proj": model.width}, spec.width),
            shared=Mlp.load(reader, f"{name}.shared_expert", spec.shared_width)
            if spec.shared_width
            else None,
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        chosen = self.spec.chosen
        return (
            Buffer("scores", self.scores.outputs, torch.float32),
            Buffer("places", chosen, torch.int32),
            Buffer("weights", chosen, torch.float32),
            Buffer("groups", 2 * chosen + 1, torch.int32),
            Buffer("copies", chosen * self.up.inputs),
            Buffer("experts up", chosen * self.up.outputs),
            Buffer("experts activated", chosen * self.down.inputs),
        )

    def apply(self, kernels: Kernels, a: Activations, batch: Batch, routed_by: Tensor | None = None) -> None:
        """`routed_by` is what the router reads, if that is not the experts' input."""
        scores, places, weights, groups, *by_token = a.of(self)
        copies, up, activated = (buffer.view(places.numel(), -1) for buffer in by_token)
        count, room = self.spec.count, min(self.spec.count, places.numel())
        routes = Routes(places, weights, *groups.view(-1)[: 2 * room + 1].tensor_split([room]))

        self.scores.apply(kernels, a.normed if routed_by is None else routed_by, scores)
        kernels.dispatch(a.normed, scores[:, :count], self.router, batch.token_starts[-1:], routes, copies)
        self.up.apply(kernels, copies, routes, up)
        activate(kernels, up, self.activation, activated)
        self.down.apply(kernels, activated, routes, copies)
        if self.shared:
            self.shared.apply(kernels, a, batch)
        gate = scores[:, count:] if self.spec.shared_gate else None
        kernels.combine(copies, routes, a.update, a.update if self.shared else None, gate)


def _expert_linear(reader: Reader, name: str, count: int, parts: dict[str, int], inputs: int) -> ExpertLinear:
    """A checkpoint has a tensor for each expert, or one for all."""
    weights, biases, biased = [], [], reader.spec.mlp_bias
    for part, outputs in parts.items():
        if reader.holds(f"{name}.{part}"):
            stack = reader.matrix(f"{name}.{part}", count, outputs, inputs)
            own = [rows_of(stack, slice(row, row + outputs)) for row in range(0, count * outputs, outputs)]
            own_biases = list(reader.floats(f"{name}.{part}.bias", count, outputs)) if biased else []
        else:
            each = {f"{name}.{expert}.{part}": outputs for expert in range(count)}
            own, own_biases = reader.weights_and_biases(each, inputs, biased)
        weights.append(own)
        biases.append(own_biases)
    return ExpertLinear.of(reader.kernels, weights, biases if biased else [])
