"""Gated DeltaNet: a mixer that keeps a state of fixed size in place of KV pages."""

from dataclasses import dataclass
from typing import Self

import torch

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import CONVOLUTION_TOKENS, DeltaRule, Norm, StateCache
from sameseed.kernels.quantized import Weight, rows_of
from sameseed.workers.model.blocks.base import Activations, Buffer, Inputs, Mixer
from sameseed.workers.model.linear import Linear
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.spec import DeltaSpec


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer[StateCache]):
    project: Linear  # a gate for each output of the rule, then the rule's input
    rule: DeltaRule
    head_norm: Norm
    out: Linear

    @classmethod
    def load(cls, reader: Reader, name: str, delta: DeltaSpec) -> Self:
        keys, values = delta.key_heads * delta.key_size, delta.value_heads * delta.value_size
        taps = reader.floats(f"{name}.conv1d.weight", 2 * keys + values, 1, CONVOLUTION_TOKENS)
        # From float64, an exponential rounds alike on any machine.
        rates = reader.floats(f"{name}.A_log", delta.value_heads).double().exp().float()
        rule = DeltaRule(
            key_heads=delta.key_heads,
            value_heads=delta.value_heads,
            key_size=delta.key_size,
            value_size=delta.value_size,
            alternating=delta.alternating,
            taps=taps[:, 0].T.contiguous(),
            decay_rates=rates,
            step_biases=reader.floats(f"{name}.dt_bias", delta.value_heads),
        )
        return cls(
            project=Linear.of(reader.kernels, _projections(reader, name, rule), []),
            rule=rule,
            head_norm=Norm(reader.floats(f"{name}.norm.weight", delta.value_size), reader.spec.norm_eps),
            out=reader.linear({f"{name}.out_proj": reader.spec.width}, values),
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return Buffer("projected", self.project.outputs), Buffer("recalled", self.out.inputs)

    @property
    def window(self) -> None:
        return None

    def new_cache(self, kernels: Kernels, size: int, dtype: torch.dtype) -> StateCache:
        return kernels.state_cache(size, self.rule)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        return 4 * (self.rule.key_size * self.out.inputs + (CONVOLUTION_TOKENS - 1) * self.rule.channels)

    def store(self, kernels: Kernels, a: Activations, inputs: Inputs, cache: StateCache) -> None:
        assert inputs.moves is not None
        projected, recalled = a.of(self)
        self.project.apply(kernels, a.normed, projected)
        kernels.delta_rule(projected[:, self.out.inputs :], self.rule, inputs.moves, cache, recalled)

    def mix(self, kernels: Kernels, a: Activations, inputs: Inputs, cache: StateCache) -> None:
        projected, recalled = a.of(self)
        heads = recalled.view(-1, self.rule.value_size)
        kernels.norm(heads, self.head_norm, heads)
        kernels.activate(projected[:, : self.out.inputs], "silu", recalled, times=recalled)
        self.out.apply(kernels, recalled, a.update)


def _projections(reader: Reader, name: str, rule: DeltaRule) -> list[Weight]:
    """The matrices of z, q, k, v, b and a."""
    heads, values = rule.value_heads, rule.value_heads * rule.value_size
    keys = rule.key_heads * rule.key_size

    def parts(fused: str, *sizes: int) -> list[Weight]:
        """A matrix that holds several has their rows grouped by key head."""
        matrix = reader.matrix(f"{name}.in_proj_{fused}", sum(sizes), reader.spec.width)
        if len(sizes) == 1:
            return [matrix]
        by_head = torch.arange(sum(sizes)).view(rule.key_heads, -1)
        shares = by_head.split([size // rule.key_heads for size in sizes], dim=1)
        return [rows_of(matrix, rows.flatten()) for rows in shares]

    if reader.holds(f"{name}.in_proj_qkvz"):
        *qkv, z = parts("qkvz", keys, keys, values, values)
    else:
        *qkv, z = parts("qkv", rule.channels) + parts("z", values)
    if reader.holds(f"{name}.in_proj_ba"):
        return [z, *qkv, *parts("ba", heads, heads)]
    return [z, *qkv, *parts("b", heads), *parts("a", heads)]
