"""A tiny model of each kind that we serve, as the arguments of `tiny_checkpoint`."""

import torch

from harness.checkpoints import DEFAULT, tiny_checkpoint


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {
    "sliding_window": 20,
    "query_pre_attn_scalar": 17,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 8.0},
}

MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 28}
GRANITE_4 = MULTIPLIERS | {
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 56,
    "mamba_n_heads": 8,
}
HYBRID = rope("default", partial_rotary_factor=0.5, mrope_section=[2, 2, 2]) | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 24,
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": GEMMA["layer_types"] * 2,
    "sliding_window": 20,
    "pad_token_id": 0,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
}
SMALL_GEMMA_4 = GEMMA_4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size": 320,
    "vocab_size_per_layer_input": 320,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
LONGROPE = rope(
    "longrope",
    short_factor=[1.0, 1.1, 1.2],
    long_factor=[1.5, 3.0, 7.0],
    partial_rotary_factor=0.5,
)
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 8,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}

MODELS = {
    "llama": ("llama", rope("default")),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-yarn": ("llama", rope("yarn", **SCALED)),
    "llama-sharded": ("llama", {"shard_size": "40KB"}),
    "llama-bfloat16": ("llama", {"dtype": torch.bfloat16}),
    "llama-float16": ("llama", {"dtype": torch.float16}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "ministral": ("ministral", {"sliding_window": 20, "layer_types": GEMMA["layer_types"]}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA3_ROPES}),
    "gpt2": ("gpt2", {}),
    "phi3": ("phi3", {"sliding_window": 20, "head_dim": DEFAULT}),
    "phi3-longrope": ("phi3", LONGROPE | {"original_max_position_embeddings": 128, "head_dim": DEFAULT}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "ministral3": (
        "ministral3",
        rope("yarn", llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0, **SCALED),
    ),
    "mistral3": ("mistral", {"outer": {"model_type": "mistral3", "vision_config": TOWER}}),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 20}),
    "qwen2-moe": ("qwen2_moe", SHARED | {"mlp_only_layers": [0]}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "granite": ("granite", MULTIPLIERS | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", MULTIPLIERS | EXPERTS),
    "granite-4": (
        "granitemoehybrid",
        GRANITE_4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "granite-4-moe": ("granitemoehybrid", GRANITE_4 | EXPERTS),
    "gpt-oss": ("gpt_oss", EXPERTS | rope("yarn", truncate=False, **SCALED) | {"sliding_window": 20}),
    "qwen3-next": (
        "qwen3_next",
        HYBRID | SHARED | rope("default", partial_rotary_factor=0.5) | {"decoder_sparse_step": 2},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"attention_bias": True, "output_gate_type": "swish"}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        HYBRID | SHARED | {"outer": {"model_type": "qwen3_5_moe", "vision_config": QWEN_TOWER}},
    ),
    "gemma4-small": ("gemma4_text", SMALL_GEMMA_4),
    "gemma4-large": (
        "gemma4_text",
        GEMMA_4
        | KEYS_AS_VALUES
        | GEMMA_EXPERTS
        | {"outer": {"model_type": "gemma4", "vision_config": TOWER}},
    ),
    "gemma4-unified": ("gemma4_unified_text", GEMMA_4 | KEYS_AS_VALUES | {"global_head_dim": 512}),
}


def tiny_family(folder, name, **changes):
    family, config = MODELS[name]
    return tiny_checkpoint(folder, family, **config | changes)
