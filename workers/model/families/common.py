"""What most families have in common, and what they say to vary it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sameseed.kernels.operands import Activation
from sameseed.workers.model.families.refusal import refusal
from sameseed.workers.model.families.rope import rope_of
from sameseed.workers.model.spec import LayerSpec, ModelSpec

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def attention_layer(config: Any, layer_type: str, partial_rope: bool = False) -> LayerSpec:
    window = _window(config, layer_type)
    return LayerSpec(rope_of(config, layer_type, head_size_of(config), partial_rope), window)


def common(
    config: Any,
    activation_field: str = "hidden_act",
    layer: Callable[[Any, str], LayerSpec] = attention_layer,
) -> ModelSpec:
    """`layer` describes a layer of one of the config's `layer_types`."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    layers = {kind: layer(config, kind) for kind in set(kinds)}
    return ModelSpec(
        logits=config.vocab_size,
        width=config.hidden_size,
        mlp_width=getattr(config, "intermediate_size", 0),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size_of(config),
        layers=tuple(layers[kind] for kind in kinds),
        norm_eps=config.rms_norm_eps,
        attention_scale=head_size_of(config) ** -0.5,
        activation=activation_of(config, activation_field),
        tied=config.tie_word_embeddings,
    )


def with_attention_bias(spec: ModelSpec, config: Any) -> ModelSpec:
    return replace(spec, qkv_bias=config.attention_bias, out_bias=config.attention_bias)


def in_layers(spec: ModelSpec, where: Callable[[int], bool] = lambda _: True, **changes: Any) -> ModelSpec:
    layers = (replace(layer, **changes) if where(index) else layer for index, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))


def head_size_of(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def activation_of(config: Any, field: str) -> Activation:
    if (name := getattr(config, field)) not in _ACTIVATIONS:
        raise refusal(field, f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def _window(config: Any, layer_type: str) -> int:
    if layer_type == "full_attention":
        return 0
    if layer_type != "sliding_attention":
        raise refusal("layer_types", f"{layer_type!r} is not supported")
    if (window := getattr(config, "sliding_window", None)) is None:
        raise refusal("sliding_window", "it is unset or switched off, but layer_types has sliding_attention")
    return int(window)
