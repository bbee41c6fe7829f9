"""Writes a folder of `tiny_checkpoint` as GGUF, with the `gguf` library, as llama.cpp's converter would."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

Types = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
_VALUE_TYPES = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}


def write_gguf(folder, path, types=("F32",), *, keys=None, tensors=None, **options):
    """The matrices get the `types` in turn, and the folder's weights become what the file dequantizes to.

    `keys` and `tensors` are added to the file's, or with the value None removed. `options` are the writer's.
    """
    config = AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    own = {f"{architecture}.{key}": value for key, value in _config_keys(config).items()}
    for key, value in (own | tokenizer_keys(AutoTokenizer.from_pretrained(folder)) | (keys or {})).items():
        if value is not None:
            getattr(writer, f"add_{_VALUE_TYPES[type(value)]}")(key, value)
    for name, tensor in (_tensors(Path(folder), config, architecture, types) | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(path))[0]


def random_blocks(kind, outputs, inputs, seed=0):
    """Random bytes whose weights are finite and small, since the library cannot quantize to every type."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    needed, generator, found = outputs * inputs // weights, np.random.default_rng(seed), []
    while sum(map(len, found)) < needed:
        blocks = generator.integers(0, 256, (4 * needed, size), np.uint8)
        with np.errstate(all="ignore"):
            found.append(blocks[np.abs(gguf.dequantize(blocks, kind)).max(1) < 0.3])
    return np.concatenate(found)[:needed].reshape(outputs, -1)


def tokenizer_keys(tokenizer, pre="gpt-2"):
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    tokens, merges = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), saved["model"]["merges"]
    added = {token["id"]: 3 if token["special"] else 4 for token in saved["added_tokens"]}
    keys = {
        "tokens": tokens,
        "token_type": [added.get(token, 1) for token in range(len(tokens))],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": tokenizer.encode("") != [],
        "model": "gpt2",
        "pre": pre,
        "merges": [" ".join(pair) for pair in merges],
    }
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _config_keys(config):
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        eps = config.layer_norm_epsilon
        return keys | {"feed_forward_length": 4 * config.n_embd, "attention.layer_norm_epsilon": eps}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        }
    if config.model_type.startswith("gemma"):
        keys |= {
            "attention.sliding_window": config.sliding_window,
            "attn_logit_softcapping": config.attn_logit_softcapping,
            "final_logit_softcapping": config.final_logit_softcapping,
        }
    return keys


def _tensors(folder, config, architecture, types):
    (number,) = [number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    weights = {
        name: weight.float().clone() for name, weight in load_file(folder / "model.safetensors").items()
    }
    tensors, matrices = {}, 0
    for name, weight in sorted(weights.items()):
        weight = weight.T if architecture == "gpt2" and ".c_" in name and weight.ndim == 2 else weight
        kind, data = Types.F32, weight.numpy()
        if weight.ndim == 2 and "wpe" not in name:
            kind, matrices = Types[types[matrices % len(types)]], matrices + 1
            try:
                data = gguf.quantize(np.ascontiguousarray(data), kind)
            except NotImplementedError:
                data = random_blocks(kind, *weight.shape, seed=matrices)
            weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data[np.arange(len(data)).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()]
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            data = data + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = np.ascontiguousarray(data), kind
    save_file(weights, folder / "model.safetensors")
    if getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        tensors["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy(), Types.F32
    return tensors
