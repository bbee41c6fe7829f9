"""Writes a folder of `tiny_checkpoint` as GGUF, with the `gguf` library, as llama.cpp's converter would."""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from harness.gguf_keys import config_keys
from harness.gguf_layout import laid_out

Types = gguf.GGMLQuantizationType
_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "gemma4_unified": "gemma4",
    "gpt_oss": "gpt-oss",
}
_OFFSET_NORMS = ("gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")
_VALUE_TYPES = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}


def write_gguf(folder, path, types=("F32",), *, keys=None, tensors=None, joined=False, **options):
    """The matrices get the `types` in turn, and the folder's weights become what the file dequantizes to.

    `keys` and `tensors` are added to the file's, or with the value None removed. `options` are the writer's.
    With `joined`, the matrices that the converter can join are joined.
    """
    whole = AutoConfig.from_pretrained(folder)
    config, architecture = whole.get_text_config(), _architecture(whole)
    writer = gguf.GGUFWriter(path, architecture, **options)
    own = {f"{architecture}.{key}": value for key, value in config_keys(config).items()}
    for key, value in (own | tokenizer_keys(AutoTokenizer.from_pretrained(folder)) | (keys or {})).items():
        if value is not None:
            getattr(writer, f"add_{_VALUE_TYPES[type(value)]}")(key, value)
    converted = _tensors(Path(folder), config, architecture, types, joined)
    for name, tensor in (converted | (tensors or {})).items():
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


def _tensors(folder, config, architecture, types, joined):
    saved = load_file(folder / "model.safetensors")
    everything = torch.cat([weight.float().flatten() for weight in saved.values()])
    # Laying out the indexes of the weights shows where each one goes, and so where to write it back.
    runs = torch.arange(len(everything)).split([weight.numel() for weight in saved.values()])
    indexes = {name: run.view(saved[name].shape) for name, run in zip(saved, runs, strict=True)}
    tensors, matrices = {}, 0
    for name, index in laid_out(indexes, config, architecture, joined).items():
        weight, kind = everything[index.contiguous()], Types.F32
        if "ffn_gate_inp" in name and name.endswith(".weight"):  # as in real models, which are bfloat16
            everything[index] = weight = weight.bfloat16().float()
        data = _shifted(name, weight, architecture).numpy()
        if weight.ndim > 1 and not re.search(r"position_embd|ffn_gate_inp|ssm_conv1d|\.bias", name):
            kind, matrices = Types[types[matrices % len(types)]], matrices + 1
            kind, data = _quantized(data, kind, seed=matrices)
            everything[index] = torch.from_numpy(gguf.dequantize(data, kind))
        tensors[name] = data, kind
    save_file({name: everything[index] for name, index in indexes.items()}, folder / "model.safetensors")
    return tensors | {name: (np.float32(values), Types.F32) for name, values in _additions(config).items()}


def _shifted(name, weight, architecture):
    if name.endswith(".ssm_a"):
        return -weight.exp()
    is_offset = architecture in _OFFSET_NORMS and name.endswith("norm.weight") and "ssm_norm" not in name
    return weight + 1 if is_offset else weight


def _quantized(data, kind, seed):
    if data.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        kind = Types.F16
    try:
        return kind, gguf.quantize(data, kind)
    except NotImplementedError:
        blocks = random_blocks(kind, math.prod(data.shape[:-1]), data.shape[-1], seed)
        return kind, blocks.reshape(*data.shape[:-1], -1)


def _additions(config):
    """The tensors that are not in the checkpoint."""
    rope = getattr(config, "rope_parameters", {})
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        return {"rope_freqs.weight": (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).tolist()}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{length}.weight": rope[f"{length}_factor"] for length in ("short", "long")}
    if config.model_type.startswith("gemma4"):
        pairs = config.per_layer_config["full_attention"].head_dim // 2
        turning = int(pairs * rope["full_attention"]["partial_rotary_factor"])
        return {"rope_freqs.weight": [1] * turning + [1e30] * (pairs - turning)}
    if config.model_type.startswith(("qwen3_5", "qwen3_next")):
        return {f"blk.{config.num_hidden_layers}.nextn.enorm.weight": [1] * config.hidden_size}
    return {}


def _architecture(config):
    if config.model_type == "granitemoehybrid":
        return "granitemoe" if config.num_local_experts else "granite"
    name = config.model_type.removesuffix("_text")
    return _ARCHITECTURES.get(name, name.replace("_", ""))
