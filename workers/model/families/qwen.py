"""Qwen 2 and 3, their mixtures of experts, and the hybrids with Gated DeltaNet."""

from dataclasses import replace
from typing import Any

from sameseed.kernels.operands import CONVOLUTION_TOKENS
from sameseed.workers.model.families.common import (
    attention_layer,
    common,
    in_layers,
    with_attention_bias,
)
from sameseed.workers.model.families.refusal import refusal
from sameseed.workers.model.spec import DeltaSpec, ExpertsSpec, LayerSpec, ModelSpec


def qwen2(config: Any) -> ModelSpec:
    return replace(common(config), qkv_bias=True)


def qwen2_moe(config: Any) -> ModelSpec:
    return _with_experts(replace(common(config), qkv_bias=config.qkv_bias), config, shared=True)


def qwen3(config: Any) -> ModelSpec:
    return replace(with_attention_bias(common(config), config), head_norms=True)


def qwen3_moe(config: Any) -> ModelSpec:
    return _with_experts(in_layers(qwen3(config), window=config.sliding_window or 0), config, shared=False)


def qwen3_5(config: Any) -> ModelSpec:
    spec = with_attention_bias(common(config, layer=_hybrid_layer), config)
    return replace(spec, head_norms=True, norm_offset=1.0, attention_gate=True)


def qwen3_5_moe(config: Any) -> ModelSpec:
    return in_layers(qwen3_5(config), experts=_experts(config, renormalized=True, shared=True))


def qwen3_next(config: Any) -> ModelSpec:
    return _with_experts(qwen3_5(config), config, shared=True)


def _hybrid_layer(config: Any, layer_type: str) -> LayerSpec:
    if layer_type != "linear_attention":
        return attention_layer(config, layer_type, partial_rope=True)
    if config.linear_conv_kernel_dim != CONVOLUTION_TOKENS:
        raise refusal("linear_conv_kernel_dim", f"it must be {CONVOLUTION_TOKENS}")
    for field in ("hidden_act", "output_gate_type"):  # transformers ignores the second
        if getattr(config, field, None) not in (None, "silu", "swish"):
            raise refusal(field, "Gated DeltaNet is supported only with silu")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise refusal("linear_num_value_heads", "it must be a multiple of linear_num_key_heads")
    delta = DeltaSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
    )
    return LayerSpec(delta=delta)


def _with_experts(spec: ModelSpec, config: Any, shared: bool) -> ModelSpec:
    def is_sparse(index: int) -> bool:
        return index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0

    if not config.num_experts:
        return spec
    return in_layers(spec, is_sparse, experts=_experts(config, config.norm_topk_prob, shared))


def _experts(config: Any, renormalized: bool, shared: bool) -> ExpertsSpec:
    return ExpertsSpec(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        renormalized=renormalized,
        shared_width=config.shared_expert_intermediate_size if shared else 0,
        shared_gate=shared,
    )
