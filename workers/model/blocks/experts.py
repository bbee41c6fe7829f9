"""A mixture of experts: each token takes a few of many small MLPs."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Activation, Batch, Router, Routes
from sameseed.workers.model.blocks.base import Activations, Buffer, FeedForward
from sameseed.workers.model.blocks.mlp import Mlp, activate
from sameseed.workers.model.expert_linear import ExpertLinear
from sameseed.workers.model.linear import Affine, Linear
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.shard import Shard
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
    shard: Shard  # has its part of every expert

    @classmethod
    def load(cls, reader: Reader, name: str, spec: ExpertsSpec) -> Self:
        model, experts = reader.spec, f"{name}.experts"
        scores = {f"{name}.gate": spec.count} | (
            {f"{name}.shared_expert_gate": 1} if spec.shared_gate else {}
        )
        return cls(
            spec=spec,
            scores=reader.linear(scores, model.width, model.mlp_bias),
            router=Router(spec.renormalized),
            up=_packed(reader, _gates_and_ups(reader, experts, spec)),
            activation=model.activation,
            down=_packed(
                reader, [_of_each(reader, experts, "down_proj", spec.count, model.width, spec.width)]
            ),
            shared=Mlp.load(reader, f"{name}.shared_expert", spec.shared_width)
            if spec.shared_width
            else None,
            shard=reader.shard,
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
            Buffer("experts activated", chosen * self.shard.share(self.down.inputs)),
        )

    def apply(self, kernels: Kernels, a: Activations, batch: Batch, routed_by: Tensor | None = None) -> None:
        """`routed_by` is what the router reads, if that is not the experts' input."""
        scores, places, weights, groups, *by_token = a.of(self)
        copies, up, activated = (buffer.view(places.numel(), -1) for buffer in by_token)
        shard, count, room = self.shard, self.spec.count, min(self.spec.count, places.numel())
        routes = Routes(places, weights, *groups.view(-1)[: 2 * room + 1].tensor_split([room]))

        self.scores.apply(kernels, a.normed if routed_by is None else routed_by, scores)
        kernels.dispatch(a.normed, scores[:, :count], self.router, batch.token_starts[-1:], routes, copies)
        self.up.apply(kernels, copies, routes, up)
        activate(kernels, up, self.activation, activated)
        results, update = shard.columns(copies), shard.columns(a.update)
        self.down.apply(kernels, shard.joined(kernels, activated, self.down.inputs), routes, results)
        if self.shared:
            self.shared.apply(kernels, a, batch)
        gate = scores[:, count:] if self.spec.shared_gate else None
        kernels.combine(results, routes, update, update if self.shared else None, gate)
        shard.complete(kernels, a.update)


def _gates_and_ups(reader: Reader, name: str, spec: ExpertsSpec) -> list[list[Affine]]:
    count, width, inputs = spec.count, spec.width, reader.spec.width
    if not (reader.holds(f"{name}.gate_up_proj") or reader.holds(f"{name}.0.gate_up_proj")):
        return [_of_each(reader, name, part, count, width, inputs) for part in ("gate_proj", "up_proj")]
    pairs = [
        both.split([width, width])
        for both in _of_each(reader, name, "gate_up_proj", count, 2 * width, inputs)
    ]
    return [list(part) for part in zip(*pairs, strict=True)]


def _of_each(reader: Reader, name: str, part: str, count: int, outputs: int, inputs: int) -> list[Affine]:
    """A checkpoint has a tensor for each expert, or one for all."""
    biased, stack = reader.spec.mlp_bias, f"{name}.{part}"
    if not reader.holds(stack):
        return [reader.affine(f"{name}.{expert}.{part}", outputs, inputs, biased) for expert in range(count)]
    bias = reader.floats(f"{stack}.bias", count, outputs).flatten() if biased else None
    return Affine.named(stack, reader.matrix(stack, count, outputs, inputs), bias).split([outputs] * count)


def _packed(reader: Reader, parts: list[list[Affine]]) -> ExpertLinear:
    own = [[expert.part(reader.shard) for expert in part] for part in parts]
    weights = [[expert.weight for expert in part] for part in own]
    biases = [[expert.bias for expert in part if expert.bias is not None] for part in own]
    return ExpertLinear.of(reader.kernels, weights, biases if biases[0] else [])
