"""The keys that llama.cpp's converter writes for a transformers config, without their first word."""

import math


def config_keys(config):
    """A key whose value is None is not written."""
    own = config.per_layer_config["full_attention"] if config.model_type.startswith("gemma4") else config
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        eps = config.layer_norm_epsilon
        return keys | {"feed_forward_length": 4 * config.n_embd, "attention.layer_norm_epsilon": eps}
    keys |= {key: _first(own, fields.split()) for key, fields in _FIELDS.items()} | _rope(own)
    if config.model_type.startswith(("gemma", "phi3", "gpt_oss")):
        keys["attention.sliding_window"] = config.sliding_window or 0
    for prefix, own_keys in _OWN.items():
        if config.model_type.startswith(prefix):
            keys |= own_keys(config)
    return keys


_FIELDS = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _first(config, fields):
    return next((getattr(config, field) for field in fields if hasattr(config, field)), None)


def _rope(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    share = 1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1)
    keys = {
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        "rope.dimension_count": int(head_size * share),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_truncate": rope.get("truncate"),
            "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
            "attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        }
    if rope["rope_type"] == "longrope":
        original = config.original_max_position_embeddings
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.attn_factor"] = math.log(config.max_position_embeddings, original) ** 0.5
    return keys


def _granite4(config):
    return {
        "attention.head_count_kv": [config.num_key_value_heads] * config.num_hidden_layers,
        "rope.scaling.finetuned": config.position_embedding_type == "rope",
        "ssm.state_size": config.mamba_d_state,
    }


def _qwen_hybrid(config):
    """The last block is for predicting drafts."""
    return {
        "block_count": config.num_hidden_layers + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types] + [False],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _gemma4(config):
    layers, sharing = range(config.num_hidden_layers), config.num_kv_shared_layers
    doubled = layers[len(layers) - sharing :] if config.use_double_wide_mlp else ()
    return {
        "feed_forward_length": [config.intermediate_size * (1 + (index in doubled)) for index in layers],
        "attention.head_count_kv": [config.per_layer_config[index].num_key_value_heads for index in layers],
        "attention.key_length_swa": config.per_layer_config["sliding_attention"].head_dim,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.shared_kv_layers": sharing,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
    }


_OWN = {
    "smollm3": lambda config: {"attention.rope_pattern": list(map(bool, config.no_rope_layers))},
    "gpt_oss": lambda config: {"expert_feed_forward_length": config.intermediate_size},
    "granitemoehybrid": _granite4,
    ("qwen3_5", "qwen3_next"): _qwen_hybrid,
    "gemma4": _gemma4,
}
