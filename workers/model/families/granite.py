"""Granite: Llama with four multipliers, with or without experts."""

from dataclasses import replace
from typing import Any

from sameseed.workers.model.families.common import (
    common,
    in_layers,
    with_attention_bias,
)
from sameseed.workers.model.spec import ExpertsSpec, ModelSpec


def granite(config: Any) -> ModelSpec:
    return replace(_multiplied(config), mlp_bias=config.mlp_bias)


def granite_moe(config: Any, shared_width: int = 0) -> ModelSpec:
    experts = ExpertsSpec(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        width=config.intermediate_size,
        shared_width=shared_width,
    )
    return in_layers(_multiplied(config), experts=experts)


def granite_hybrid(config: Any) -> ModelSpec:
    """Those with Mamba layers were refused earlier."""
    if config.num_local_experts:
        spec = granite_moe(config, config.shared_intermediate_size)
    else:
        spec = replace(_multiplied(config), mlp_width=config.shared_intermediate_size)
    return spec if config.position_embedding_type == "rope" else in_layers(spec, rope=None)


def _multiplied(config: Any) -> ModelSpec:
    return replace(
        with_attention_bias(common(config), config),
        embedding_scale=float(config.embedding_multiplier),
        attention_scale=float(config.attention_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_divisor=float(config.logits_scaling),
    )
