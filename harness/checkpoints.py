"""Tiny random models on disk, saved by transformers."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.tokenizers import byte_level_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def tiny_checkpoint(
    folder, family="llama", *, tokenizer=None, dtype=torch.float32, shard_size="1GB", **config
):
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
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | tokens | config))
    randomize(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def randomize(model):
    """Norm weights and biases too: at their initial 1 and 0, no test would see a loader drop them."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(noise * 0.2 if parameter.ndim == 2 else parameter + noise * 0.2)
