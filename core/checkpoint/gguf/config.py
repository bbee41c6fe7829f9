"""From a GGUF header to the config.json that the model had before it was converted."""

from pathlib import Path

from sameseed.core.checkpoint.files import Json, checked
from sameseed.core.checkpoint.gguf.architectures import ARCHITECTURES, architecture_of
from sameseed.core.checkpoint.gguf.header import Header
from sameseed.core.checkpoint.gguf.keys import Keys
from sameseed.core.checkpoint.gguf.tensors import Tensors, separate_tensors
from sameseed.core.errors import SetupError


def keys_of(header: Header, path: Path) -> Keys:
    name = architecture_of(header, path)
    architecture, own = ARCHITECTURES[name], header.under(name)
    scaling = header.under(f"{name}.rope.scaling")
    usual = {key: value for key, value in scaling.items() if key not in architecture.scaling_keys}
    keys = checked(own | {"rope.scaling": usual}, Keys, f"{path}: {name}")
    if keys.experts and not architecture.has_experts:
        raise SetupError(f"{path}: {name}.expert_count: a mixture of experts is not supported in {name}")
    for key in architecture.needed_keys:
        if key not in own:
            raise SetupError(f"{path} lacks the key {name}.{key}: use a file that llama.cpp converted")
    return keys


def config_of(header: Header, path: Path) -> Json:
    keys, architecture = keys_of(header, path), ARCHITECTURES[architecture_of(header, path)]
    tensors = separate_tensors(header, architecture, keys)
    last_norm = f"blk.{keys.layers - 1}.attn_norm.weight"
    for needed in ("token_embd.weight", last_norm, *architecture.needed_tensors):
        if needed not in tensors:
            raise SetupError(f"{path} lacks the tensor {needed}")
    config = {
        "model_type": architecture.model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "is_causal": keys.causal,
    }
    if keys.per_layer_width:
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    if architecture.model_type == "gpt2":
        return config | _gpt2(keys)
    return config | _common(keys, tensors) | architecture.own_fields(keys, tensors)


def _common(keys: Keys, tensors: Tensors) -> Json:
    """A layer that should not differ from the first, and does, is refused by the shapes of its tensors."""
    return {
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.context,
        "hidden_size": keys.width,
        "intermediate_size": keys.mlp_width_in(0),
        "num_attention_heads": keys.heads,
        "num_key_value_heads": keys.kv_heads_in(0),
        "head_dim": keys.head_size,
        "rms_norm_eps": keys.rms_eps,
        "rope_parameters": keys.rope_parameters(),
        "attention_bias": any(name.endswith(".attn_q.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "pad_token_id": None,  # some families' defaults lie outside a small vocabulary
    }


def _gpt2(keys: Keys) -> Json:
    return {
        "n_layer": keys.layers,
        "n_positions": keys.context,
        "n_embd": keys.width,
        "n_inner": keys.mlp_width_in(0),
        "n_head": keys.heads,
        "layer_norm_epsilon": keys.layer_norm_eps,
    }
