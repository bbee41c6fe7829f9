"""Llama, and the families that differ from it in a detail."""

from dataclasses import replace
from functools import partial
from typing import Any

from sameseed.workers.model.families.common import (
    attention_layer,
    common,
    in_layers,
    with_attention_bias,
)
from sameseed.workers.model.spec import ExpertsSpec, ModelSpec


def llama(config: Any) -> ModelSpec:
    return replace(with_attention_bias(common(config), config), mlp_bias=config.mlp_bias)


def mistral(config: Any) -> ModelSpec:
    return in_layers(common(config), window=config.sliding_window or 0)


def ministral(config: Any) -> ModelSpec:
    """What transformers calls a Mistral with `layer_types`."""
    return common(config)


def ministral3(config: Any) -> ModelSpec:
    spec, parameters = mistral(config), config.rope_parameters
    rope, growth = spec.layers[0].rope, parameters.get("llama_4_scaling_beta")
    if not (rope and growth):
        return spec
    period = parameters["original_max_position_embeddings"]
    return in_layers(spec, rope=replace(rope, query_growth=growth, growth_period=period))


def mixtral(config: Any) -> ModelSpec:
    count, chosen = config.num_local_experts, config.num_experts_per_tok
    return in_layers(
        mistral(config), experts=ExpertsSpec(count=count, chosen=chosen, width=config.intermediate_size)
    )


def phi3(config: Any) -> ModelSpec:
    spec = common(config, layer=partial(attention_layer, partial_rope=True))
    return in_layers(spec, window=config.sliding_window or 0)


def smollm3(config: Any) -> ModelSpec:
    has_rope = config.no_rope_layers  # in spite of its name
    return in_layers(llama(config), lambda index: not has_rope[index], rope=None)
