"""Tiny random models on disk, saved by transformers."""

import shutil
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from harness.tokenizers import byte_level_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DEFAULT = object()
# Means and deviations under which a state outlasts a few pages, sinks weigh, and gpt-oss's clamps bind.
_SPREADS = {"A_log": (-3, 1), "dt_bias": (-1, 1), "sinks": (2, 2), "gate_up_proj_bias": (0, 4)}


def tiny_checkpoint(
    folder,
    family="llama",
    *,
    tokenizer=None,
    dtype=torch.float32,
    shard_size="1GB",
    original_format=True,
    outer=None,
    **config,
):
    """`outer` is the config of a multimodal model around it. A field that is DEFAULT is left out."""
    tokenizer = tokenizer or byte_level_tokenizer()
    shape = {
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 512,
    }
    if family != "gpt2":
        shape |= {"intermediate_size": 88, "num_key_value_heads": 2}
    if family not in ("gpt2", "qwen2"):
        shape["head_dim"] = 24
    tokens = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }
    fields = {name: value for name, value in (shape | tokens | config).items() if value is not DEFAULT}
    text = AutoConfig.for_model(family, **deepcopy(fields))
    if outer:
        model = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(**deepcopy(outer), text_config=text)
        )
    else:
        model = AutoModelForCausalLM.from_config(text)
    randomize(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size, save_original_format=original_format)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def with_other_weights(model, folder):
    """A copy of a model in which every tensor is a little larger, as after training."""
    path = Path(shutil.copytree(model, folder), "model.safetensors")
    save_file({name: tensor * 1.1 for name, tensor in load_file(path).items()}, path)
    return Path(folder)


def randomize(model):
    """Norm weights and biases too: at their initial 1 and 0, no test would see a loader drop them."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for name, parameter in [*model.named_parameters(), *scalars]:
            noise = torch.randn(parameter.shape, generator=generator)
            if spread := _SPREADS.get(name.rpartition(".")[2]):
                parameter.copy_(spread[0] + noise * spread[1])
            else:
                parameter.copy_(noise * 0.2 if parameter.ndim > 1 else parameter + noise * 0.2)
            if model.config.model_type.startswith("gemma4") and "q_norm" in name:
                parameter /= len(parameter) ** 0.5  # its attention has no scale but this weight
