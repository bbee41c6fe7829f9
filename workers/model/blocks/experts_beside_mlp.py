"""A dense MLP and a mixture of experts that both read the stream, each through norms of its own."""

from dataclasses import dataclass, replace
from typing import Self

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Batch, Norm
from sameseed.workers.model.blocks.base import Activations, Buffer, FeedForward
from sameseed.workers.model.blocks.experts import Experts
from sameseed.workers.model.blocks.mlp import Mlp
from sameseed.workers.model.reader import Reader


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlp(FeedForward):
    mlp: Mlp
    after_mlp: Norm
    before_router: Norm
    before_experts: Norm
    experts: Experts
    after_experts: Norm

    @classmethod
    def load(cls, reader: Reader, layer: str, mlp: Mlp, experts: Experts) -> Self:
        spec = reader.spec
        scales = reader.floats(f"{layer}.router.per_expert_scale", experts.spec.count)
        router_weight = reader.floats(f"{layer}.router.scale", spec.width) * spec.width**-0.5
        return cls(
            mlp=mlp,
            after_mlp=reader.norm(f"{layer}.post_feedforward_layernorm_1"),
            before_router=Norm(router_weight, spec.norm_eps),
            before_experts=reader.norm(f"{layer}.pre_feedforward_layernorm_2"),
            experts=replace(experts, router=replace(experts.router, expert_scales=scales)),
            after_experts=reader.norm(f"{layer}.post_feedforward_layernorm_2"),
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (Buffer("beside", self.mlp.up.inputs),)

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        (beside,) = a.of(self)
        self.mlp.apply(kernels, a, batch)
        kernels.norm(a.update, self.after_mlp, a.update)

        kernels.norm(a.stream, self.before_router, beside)
        kernels.norm(a.stream, self.before_experts, a.normed)
        self.experts.apply(kernels, replace(a, update=beside), batch, routed_by=beside)
        kernels.norm(beside, self.after_experts, beside)
        kernels.scale(a.update, 1.0, a.update, add=beside)
