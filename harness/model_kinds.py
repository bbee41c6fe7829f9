"""Experts, the delta rule, sinks and shared caches: a few layers at real models' sizes, and toy ones."""

from dataclasses import replace
from typing import NamedTuple

import torch

from harness.synthetic import QWEN3_8B, TOY, FourBitWeights
from sameseed.kernels.quantized import Coding, Grid, Quantized, Weight
from sameseed.workers.model.formats.floats import DOUBLED_FP4
from sameseed.workers.model.spec import DeltaSpec, ExpertsSpec, LayerSpec, ModelSpec, Rope
from sameseed.workers.model.weights import RandomWeights


class Mxfp4Experts(FourBitWeights):
    """The other matrices are dense."""

    def take(self, name: str, *shape: int) -> Weight:
        if ".experts." not in name or len(shape) != 2:
            return RandomWeights.take(self, name, *shape)
        return as_mxfp4(super().take(name, *shape))


def as_mxfp4(matrix: Quantized) -> Quantized:
    powers = matrix.coding.scale[0].values.float().log2().floor().exp2()
    return Quantized(matrix.codes, Coding(table=DOUBLED_FP4, scale=(Grid(powers.to(torch.bfloat16), 32),)))


class Kind(NamedTuple):
    full: ModelSpec
    toy: ModelSpec
    weights: type[RandomWeights] = RandomWeights


def _rope(dimensions: int) -> Rope:
    return Rope(tuple(1e4 ** (-pair / dimensions) for pair in range(0, dimensions, 2)))


def _experts(base: ModelSpec, experts: ExpertsSpec, layers: int, **sizes: int) -> ModelSpec:
    return replace(base, layers=(replace(base.layers[0], experts=experts),) * layers, **sizes)


def _hybrid(base: ModelSpec, delta: DeltaSpec, experts: ExpertsSpec, **sizes: int) -> ModelSpec:
    spec = replace(base, attention_gate=True, **sizes)
    experts = replace(experts, shared_width=experts.width, shared_gate=True)
    return replace(
        spec, layers=(LayerSpec(delta=delta, experts=experts), LayerSpec(_rope(spec.head_size // 4)))
    )


def _gpt_oss(base: ModelSpec, experts: ExpertsSpec, window: int, **sizes: int) -> ModelSpec:
    spec = replace(base, activation="clamped_swiglu", sinks=True, head_norms=False, **sizes)
    layers = (LayerSpec(_rope(spec.head_size), window, experts=experts), LayerSpec(_rope(spec.head_size)))
    return replace(spec, layers=layers, qkv_bias=True, out_bias=True, mlp_bias=True)


def _gemma4(base: ModelSpec, experts: ExpertsSpec, window: int, **sizes: int) -> ModelSpec:
    """It has both the large models' experts, and the small ones' shared cache and per-layer inputs."""
    spec = replace(base, activation="gelu_tanh", post_norms=True, value_norm=True, layer_scales=True, **sizes)
    sliding = LayerSpec(_rope(spec.head_size), window, experts=replace(experts, beside_mlp=True))
    size = 2 * spec.head_size
    full = LayerSpec(_rope(size), head_size=size, kv_heads=-(-spec.kv_heads // 4), values_are_keys=True)
    return replace(spec, layers=(sliding, full, replace(full, cache_of=1)), per_layer_width=spec.head_size)


_FEW = ExpertsSpec(count=3, chosen=2, width=12)
KINDS = {
    "experts": Kind(  # Qwen3-30B-A3B
        _experts(QWEN3_8B, ExpertsSpec(count=128, chosen=8, width=768), 2, width=2048, kv_heads=4),
        _experts(TOY, replace(_FEW, renormalized=False), 1),
    ),
    "hybrid": Kind(  # Qwen3-Next-80B-A3B, whose layers are those of Qwen3.5
        _hybrid(
            QWEN3_8B,
            DeltaSpec(key_heads=16, value_heads=32, key_size=128, value_size=128),
            ExpertsSpec(count=512, chosen=10, width=512),
            width=2048,
            heads=16,
            kv_heads=2,
            head_size=256,
        ),
        _hybrid(TOY, DeltaSpec(key_heads=1, value_heads=2, key_size=12, value_size=6), _FEW),
    ),
    "gpt-oss": Kind(
        _gpt_oss(
            QWEN3_8B, ExpertsSpec(count=32, chosen=4, width=2880), 128, width=2880, heads=64, head_size=64
        ),
        _gpt_oss(TOY, _FEW, 3),
        Mxfp4Experts,
    ),
    "Gemma 4": Kind(
        _gemma4(
            QWEN3_8B,
            ExpertsSpec(count=128, chosen=8, width=704),
            1024,
            width=2816,
            mlp_width=2112,
            heads=16,
            head_size=256,
        ),
        _gemma4(TOY, _FEW, 3),
    ),
}
