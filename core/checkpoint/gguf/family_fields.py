"""For each family, the fields of config.json that only it has, rebuilt from a GGUF header."""

from collections.abc import Container

from sameseed.core.checkpoint.files import Json
from sameseed.core.checkpoint.gguf.keys import Keys, plain_rope

Tensors = Container[str]


def nothing(keys: Keys, tensors: Tensors) -> Json:
    return {}


def llama(keys: Keys, tensors: Tensors) -> Json:
    return {"model_type": "mixtral", **_local_experts(keys)} if keys.experts else {}


def mistral3(keys: Keys, tensors: Tensors) -> Json:
    rope = keys.rope_parameters()
    if keys.mscale_all_dim:  # no key holds mscale, which is 1 in Mistral's models
        rope |= {"mscale": 1.0, "mscale_all_dim": keys.mscale_all_dim}
    if keys.query_growth:
        period = keys.scaling.original_context_length or keys.context
        rope |= {"llama_4_scaling_beta": keys.query_growth, "original_max_position_embeddings": period}
    return {"rope_parameters": rope}


def smollm3(keys: Keys, tensors: Tensors) -> Json:
    return {"no_rope_layers": list(map(int, keys.by_layer(keys.has_rope or 4)))}


def phi3(keys: Keys, tensors: Tensors) -> Json:
    """longrope's factors are tensors, so they are applied when the weights are at hand."""
    return {"sliding_window": keys.window or None}


def granite(keys: Keys, tensors: Tensors) -> Json:
    """The converter calls a Granite 4 without Mamba layers `granite` or `granitemoe` too."""
    fields = _local_experts(keys) | {
        "model_type": "granitemoe" if keys.experts else "granite",
        "embedding_multiplier": keys.embedding_scale,
        "attention_multiplier": keys.attention_scale or max(keys.head_size, 1) ** -0.5,
        "residual_multiplier": keys.residual_scale,
        "logits_scaling": keys.logit_divisor,
    }
    has_rope = keys.scaling.finetuned is not False
    if has_rope and not keys.shared_width:
        return fields
    return fields | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * keys.layers,
        "shared_intermediate_size": keys.shared_width or (0 if keys.experts else keys.mlp_width_in(0)),
        "position_embedding_type": "rope" if has_rope else "nope",
        "mamba_n_heads": 1,  # unused, but transformers checks that it divides the width
    }


def gpt_oss(keys: Keys, tensors: Tensors) -> Json:
    rope = keys.rope_parameters()
    if rope["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # as in OpenAI's configs; older files lack the key
    return _local_experts(keys) | _windows(keys, keys.window, period=2) | {"rope_parameters": rope}


def qwen2_moe(keys: Keys, tensors: Tensors) -> Json:
    return _qwen_experts(keys, renormalized=False) | {"qkv_bias": "blk.0.attn_q.bias" in tensors}


def qwen3_moe(keys: Keys, tensors: Tensors) -> Json:
    return _qwen_experts(keys, renormalized=True)


def qwen_hybrid(keys: Keys, tensors: Tensors) -> Json:
    recurrent = keys.by_layer(keys.recurrent or keys.attention_period)
    return (_qwen_experts(keys, renormalized=True) if keys.experts else {}) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "rope_parameters": {"partial_rotary_factor": 1.0} | keys.rope_parameters(),
        "linear_conv_kernel_dim": keys.delta_taps,
        "linear_num_key_heads": keys.delta_key_heads,
        "linear_num_value_heads": keys.delta_value_heads,
        "linear_key_head_dim": keys.delta_key_size,
        "linear_value_head_dim": keys.delta_values // keys.delta_value_heads,
    }


def gemma2(keys: Keys, tensors: Tensors) -> Json:
    return _windows(keys, keys.window or 4096, period=2) | _gemma_scales(keys, layers_of_27b=46)


def gemma3(keys: Keys, tensors: Tensors) -> Json:
    ropes = _gemma_ropes(keys, keys.head_size)
    return _windows(keys, keys.window, period=6) | _gemma_scales(keys, layers_of_27b=62) | ropes


def gemma4(keys: Keys, tensors: Tensors) -> Json:
    """That the slow pairs of its full layers stand still is in the tensor `rope_freqs`."""
    slides, head_size = keys.by_layer(keys.window_pattern or 6), keys.window_key_length or keys.head_size
    first = {kind: slides.index(kind) if kind in slides else 0 for kind in (True, False)}
    fields = _windows(keys, keys.window, period=6) | _gemma_ropes(keys, head_size)
    if keys.experts:
        fields |= {
            "enable_moe_block": True,
            "num_experts": keys.experts,
            "top_k_experts": keys.chosen_experts,
            "moe_intermediate_size": keys.expert_width,
        }
    return fields | {
        "head_dim": head_size,
        "num_key_value_heads": keys.kv_heads_in(first[True]),
        "global_head_dim": keys.head_size,
        "num_global_key_value_heads": keys.kv_heads_in(first[False]),
        "attention_k_eq_v": f"blk.{first[False]}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": keys.sharing_layers,
        "use_double_wide_mlp": keys.mlp_width_in(-1) != keys.mlp_width_in(0),
        "hidden_size_per_layer_input": keys.per_layer_width,
        "final_logit_softcapping": keys.logit_cap,
    }


def _local_experts(keys: Keys) -> Json:
    return {"num_local_experts": keys.experts, "num_experts_per_tok": keys.chosen_experts}


def _qwen_experts(keys: Keys, renormalized: bool) -> Json:
    """No key says whether the router's weights are `renormalized`: each architecture has its own rule."""
    return {
        "num_experts": keys.experts,
        "num_experts_per_tok": keys.chosen_experts,
        "moe_intermediate_size": keys.expert_width,
        "shared_expert_intermediate_size": keys.shared_width,
        "norm_topk_prob": renormalized,
    }


def _windows(keys: Keys, window: int, period: int) -> Json:
    slides = keys.by_layer(keys.window_pattern or period)
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
    }


def _gemma_scales(keys: Keys, layers_of_27b: int) -> Json:
    return {
        "attn_logit_softcapping": keys.attention_cap,
        "final_logit_softcapping": keys.logit_cap,
        # No key holds it. Of Google's sizes, only 27B does not use the head size.
        "query_pre_attn_scalar": keys.width // keys.heads if keys.layers == layers_of_27b else keys.head_size,
    }


def _gemma_ropes(keys: Keys, window_head_size: int) -> Json:
    local = plain_rope(keys.window_theta, keys.window_rotated, window_head_size)
    return {"rope_parameters": {"full_attention": keys.rope_parameters(), "sliding_attention": local}}
