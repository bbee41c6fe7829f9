"""GPT-2 and gpt-oss."""

from dataclasses import replace
from typing import Any

from sameseed.kernels.operands import SWIGLU_ALPHA, SWIGLU_LIMIT
from sameseed.workers.model.families.common import (
    activation_of,
    common,
    in_layers,
    with_attention_bias,
)
from sameseed.workers.model.families.refusal import refusal
from sameseed.workers.model.spec import ExpertsSpec, LayerSpec, ModelSpec


def gpt2(config: Any) -> ModelSpec:
    for name in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if getattr(config, name):
            raise refusal(name, "GPT-2 with it is not supported")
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
        activation=activation_of(config, "activation_function"),
        tied=config.tie_word_embeddings,
        learned_positions=config.n_positions,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def gpt_oss(config: Any) -> ModelSpec:
    for name, usual in (("swiglu_alpha", SWIGLU_ALPHA), ("swiglu_limit", SWIGLU_LIMIT)):
        if getattr(config, name, usual) != usual:
            raise refusal(name, f"it must be {usual}")
    count, chosen = config.num_local_experts, config.num_experts_per_tok
    spec = in_layers(
        common(config), experts=ExpertsSpec(count=count, chosen=chosen, width=config.intermediate_size)
    )
    return replace(with_attention_bias(spec, config), activation="clamped_swiglu", mlp_bias=True, sinks=True)
