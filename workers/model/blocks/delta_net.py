"""Gated DeltaNet: a mixer that keeps a state of fixed size in place of KV pages."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import CONVOLUTION_TOKENS, DeltaRule, Norm, StateCache
from sameseed.workers.model.blocks.base import Activations, Buffer, Inputs, Mixer
from sameseed.workers.model.linear import Affine, ClosingLinear, Linear
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.shard import Shard
from sameseed.workers.model.spec import DeltaSpec


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer[StateCache]):
    project: Linear  # a gate for each output of the rule, then the rule's input
    rule: DeltaRule
    head_norm: Norm
    out: ClosingLinear

    @classmethod
    def load(cls, reader: Reader, name: str, delta: DeltaSpec) -> Self:
        keys, values = delta.key_heads * delta.key_size, delta.value_heads * delta.value_size
        heads, own_values = reader.shard.part(delta.value_heads), reader.shard.part(values)
        own_keys = torch.arange(keys).view(delta.key_heads, -1)[_key_heads(delta, reader.shard)].flatten()
        channels = torch.cat([own_keys, keys + own_keys, 2 * keys + torch.arange(values)[own_values]])
        taps = reader.floats(f"{name}.conv1d.weight", 2 * keys + values, 1, CONVOLUTION_TOKENS)
        # From float64, an exponential rounds alike on any machine.
        rates = reader.floats(f"{name}.A_log", delta.value_heads).double().exp().float()
        rule = DeltaRule(
            key_heads=len(own_keys) // delta.key_size,
            value_heads=reader.shard.share(delta.value_heads),
            key_size=delta.key_size,
            value_size=delta.value_size,
            alternating=delta.alternating,
            taps=taps[channels, 0].T.contiguous(),
            decay_rates=rates[heads],
            step_biases=reader.floats(f"{name}.dt_bias", delta.value_heads)[heads],
        )
        q, k, v, z, b, a = _projections(reader, name, delta)
        own = [z.rows(own_values), q.rows(own_keys), k.rows(own_keys), v.rows(own_values)]
        return cls(
            project=Linear.of(reader.kernels, [*own, b.rows(heads), a.rows(heads)]),
            rule=rule,
            head_norm=Norm(reader.floats(f"{name}.norm.weight", delta.value_size), reader.spec.norm_eps),
            out=reader.closing(reader.affine(f"{name}.out_proj", reader.spec.width, values)),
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


def _key_heads(delta: DeltaSpec, shard: Shard) -> Tensor:
    """Those that the shard's value heads use, in an order that `DeltaRule.alternating` still describes."""
    if not delta.alternating:
        return torch.tensor(shard.heads(delta.key_heads))
    used = torch.tensor(shard.heads(delta.value_heads)) % delta.key_heads
    return used if len(used) % delta.key_heads else used[: delta.key_heads]


def _projections(reader: Reader, name: str, delta: DeltaSpec) -> list[Affine]:
    """Those of q, k, v, z, b and a."""
    heads, keys = delta.value_heads, delta.key_heads * delta.key_size
    values = heads * delta.value_size

    def read(letters: str, *sizes: int) -> Affine:
        return reader.affine(f"{name}.in_proj_{letters}", sum(sizes), reader.spec.width)

    def grouped_by_key_head(letters: str, *sizes: int) -> list[Affine]:
        fused, by_head = read(letters, *sizes), torch.arange(sum(sizes)).view(delta.key_heads, -1)
        shares = by_head.split([size // delta.key_heads for size in sizes], dim=1)
        return [fused.rows(rows.flatten()) for rows in shares]

    if reader.holds(f"{name}.in_proj_qkvz"):
        qkvz = grouped_by_key_head("qkvz", keys, keys, values, values)
    else:
        qkvz = [*read("qkv", keys, keys, values).split([keys, keys, values]), read("z", values)]
    if reader.holds(f"{name}.in_proj_ba"):
        return qkvz + grouped_by_key_head("ba", heads, heads)
    return [*qkvz, read("b", heads), read("a", heads)]
