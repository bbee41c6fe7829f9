"""From a checkpoint's config to its spec. transformers knows each family's defaults and RoPE frequencies."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.checkpoint.families import check_supported
from sameseed.core.checkpoint.files import CONFIG, one_line
from sameseed.core.checkpoint.gguf.checkpoint import GgufCheckpoint
from sameseed.core.checkpoint.staging import load_staged
from sameseed.core.errors import SetupError
from sameseed.kernels.operands import MAX_HEAD_SIZE, Activation
from sameseed.workers.model.formats.gguf_weights import GgufWeights
from sameseed.workers.model.spec import LayerSpec, ModelSpec, Rope

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ROPE_FIELDS = "rope_parameters or rope_scaling"
_FIXED_ROPES = ("llama3", "linear", "yarn")  # the others change with the length, and so with the chunking


def spec_of(checkpoint: Checkpoint) -> ModelSpec:
    check_supported(checkpoint.config)
    if isinstance(checkpoint, GgufCheckpoint):
        return _gguf_spec(checkpoint)
    return load_staged(checkpoint.folder, (CONFIG,), _read_spec, CONFIG)


def _gguf_spec(checkpoint: GgufCheckpoint) -> ModelSpec:
    from transformers import AutoConfig

    try:
        spec = _checked_spec(AutoConfig.for_model(**deepcopy(checkpoint.config)))
    except Exception as error:  # transformers' checks raise errors of many kinds
        problem = one_line(error).removeprefix(f"{CONFIG}: ")
        raise SetupError(f"{checkpoint.path}, read as a {CONFIG}: {problem}") from error
    return GgufWeights(checkpoint).completed(spec)


def _read_spec(folder: Path) -> ModelSpec:
    from transformers import AutoConfig

    return _checked_spec(AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config())


def _checked_spec(config: Any) -> ModelSpec:
    check_supported({"model_type": config.model_type})
    if getattr(config, "is_causal", True) is False:
        raise _refusal("is_causal", "a model that attends to later tokens cannot generate")
    spec = _BUILDERS[config.model_type](config)
    if not 0 < spec.head_size <= MAX_HEAD_SIZE or spec.head_size % 2:
        raise _refusal(
            "n_embd / n_head" if spec.style == "gpt2" else "head_dim, or hidden_size / num_attention_heads",
            f"the head size is {spec.head_size}; it must be even and at most {MAX_HEAD_SIZE}",
        )
    if spec.heads % spec.kv_heads:
        raise _refusal(
            "num_attention_heads and num_key_value_heads",
            f"{spec.heads} query heads cannot share {spec.kv_heads} key heads evenly",
        )
    return spec


def _refusal(field: str, problem: str) -> SetupError:
    return SetupError(f"{CONFIG}: {field}: {problem}")


def _llama(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return replace(_common(config), qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


def _mistral(config: Any) -> ModelSpec:
    spec = _common(config)
    return replace(
        spec, layers=tuple(replace(layer, window=config.sliding_window or 0) for layer in spec.layers)
    )


def _ministral(config: Any) -> ModelSpec:
    """What transformers calls a Mistral with `layer_types`."""
    return _common(config)


def _qwen2(config: Any) -> ModelSpec:
    return replace(_common(config), qkv_bias=True)


def _qwen3(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return replace(_common(config), qkv_bias=bias, out_bias=bias, head_norms=True)


def _gemma2(config: Any) -> ModelSpec:
    if getattr(config, "use_bidirectional_attention", None):
        raise _refusal("use_bidirectional_attention", "a model that attends to later tokens cannot generate")
    return replace(
        _common(config, "hidden_activation"),
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
        post_norms=True,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=config.query_pre_attn_scalar**-0.5,
        attention_cap=config.attn_logit_softcapping or 0.0,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _gemma3(config: Any) -> ModelSpec:
    return replace(_gemma2(config), head_norms=True)


def _gpt2(config: Any) -> ModelSpec:
    for name in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if getattr(config, name):
            raise _refusal(name, "GPT-2 with it is not supported")
    head_size = config.n_embd // config.n_head
    return ModelSpec(
        style="gpt2",
        logits=config.vocab_size,
        width=config.n_embd,
        mlp_width=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        layers=(LayerSpec(),) * config.n_layer,
        norm_eps=config.layer_norm_epsilon,
        attention_scale=head_size**-0.5 if config.scale_attn_weights else 1.0,
        activation=_activation(config, "activation_function"),
        tied=config.tie_word_embeddings,
        learned_positions=config.n_positions,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


_BUILDERS = {
    "llama": _llama,
    "mistral": _mistral,
    "ministral": _ministral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
}


def _common(config: Any, activation_field: str = "hidden_act") -> ModelSpec:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    layers = {kind: LayerSpec(_rope(config, kind, head_size), _window(config, kind)) for kind in set(kinds)}
    return ModelSpec(
        logits=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        layers=tuple(layers[kind] for kind in kinds),
        norm_eps=config.rms_norm_eps,
        attention_scale=head_size**-0.5,
        activation=_activation(config, activation_field),
        tied=config.tie_word_embeddings,
    )


def _window(config: Any, layer_type: str) -> int:
    if layer_type == "full_attention":
        return 0
    if layer_type != "sliding_attention":
        raise _refusal("layer_types", f"{layer_type!r} is not supported")
    if (window := getattr(config, "sliding_window", None)) is None:
        raise _refusal("sliding_window", "it is unset or switched off, but layer_types has sliding_attention")
    return int(window)


def _activation(config: Any, field: str) -> Activation:
    if (name := getattr(config, field)) not in _ACTIVATIONS:
        raise _refusal(field, f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def _rope(config: Any, layer_type: str, head_size: int) -> Rope:
    own_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters[own_type] if own_type else config.rope_parameters
    kind = parameters["rope_type"]
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise _refusal("partial_rotary_factor", "RoPE on a part of each head is not supported")
    if kind == "default":
        return plain_rope(parameters["rope_theta"], head_size)
    if kind not in _FIXED_ROPES:
        raise _refusal(
            _ROPE_FIELDS,
            f"RoPE of type {kind!r} is not supported; these are: default, {', '.join(_FIXED_ROPES)}",
        )
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters["rope_theta"] = _Base(parameters["rope_theta"])
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=own_type)
    if not (frequencies * scale).isfinite().all():
        raise _refusal(_ROPE_FIELDS, "the frequencies that they give are not finite")
    return Rope(tuple(frequencies.tolist()), scale)


class _Base(float):
    """torch's float32 powers differ between processors. Rounded from float64, they are the same on all."""

    def __pow__(self, exponents: Any) -> Any:  # type: ignore[override]
        return (float(self) ** exponents.double()).float()


def plain_rope(base: float, head_size: int) -> Rope:
    return Rope(tuple((1.0 / _Base(base) ** (torch.arange(0, head_size, 2).float() / head_size)).tolist()))
