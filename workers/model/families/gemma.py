"""Gemma 2, 3 and 4."""

from dataclasses import replace
from typing import Any

from sameseed.workers.model.families.common import (
    attention_layer,
    common,
    in_layers,
    with_attention_bias,
)
from sameseed.workers.model.families.refusal import refusal
from sameseed.workers.model.spec import ExpertsSpec, LayerSpec, ModelSpec


def gemma2(config: Any) -> ModelSpec:
    if getattr(config, "use_bidirectional_attention", None):
        raise refusal("use_bidirectional_attention", "a model that attends to later tokens cannot generate")
    return replace(
        _gemma(common(config, "hidden_activation"), config),
        norm_offset=1.0,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_cap=config.attn_logit_softcapping or 0.0,
    )


def gemma3(config: Any) -> ModelSpec:
    return replace(gemma2(config), head_norms=True)


def gemma4(config: Any) -> ModelSpec:
    """Head sizes differ between its layers, so only a layer's own config has one."""
    spec = common(
        config.per_layer_config[0], "hidden_activation", lambda _, kind: _gemma4_layer(config, kind)
    )
    spec = replace(
        _gemma(spec, config), attention_scale=1.0, head_norms=True, value_norm=True, layer_scales=True
    )
    if width := getattr(config, "hidden_size_per_layer_input", 0):
        if config.vocab_size_per_layer_input != config.vocab_size:
            raise refusal("vocab_size_per_layer_input", "it must equal vocab_size")
        spec = replace(spec, per_layer_width=width)
    if getattr(config, "enable_moe_block", False):
        count, chosen, width = config.num_experts, config.top_k_experts, config.moe_intermediate_size
        spec = in_layers(spec, experts=ExpertsSpec(count=count, chosen=chosen, width=width, beside_mlp=True))
    return _with_shared_caches(spec, config)


def _gemma(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(
        with_attention_bias(spec, config),
        post_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _gemma4_layer(config: Any, layer_type: str) -> LayerSpec:
    own = config.per_layer_config[layer_type]
    return replace(
        attention_layer(own, layer_type),
        head_size=own.head_dim,
        kv_heads=own.num_key_value_heads,
        values_are_keys=config.attention_k_eq_v and layer_type == "full_attention",
    )


def _with_shared_caches(spec: ModelSpec, config: Any) -> ModelSpec:
    """Each of the last layers reads the cache of the last layer of its type that has one."""
    owning = max(len(spec.layers) - config.num_kv_shared_layers, 0)
    owners = {kind: index for index, kind in enumerate(config.layer_types[:owning])}
    if owners.keys() != set(config.layer_types):
        raise refusal("num_kv_shared_layers", "it leaves a type of layer without a cache to read")
    width = 2 * spec.mlp_width if config.use_double_wide_mlp else 0
    sharing = (
        replace(layer, cache_of=owners[kind], mlp_width=width)
        for layer, kind in zip(spec.layers[owning:], config.layer_types[owning:], strict=True)
    )
    return replace(spec, layers=(*spec.layers[:owning], *sharing))
