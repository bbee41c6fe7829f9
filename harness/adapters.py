"""Random LoRA adapters on disk, saved by peft."""

import json
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def tiny_adapter(model, folder, seed=0, spread=0.1, **config):
    """By default it has rank 4, on every linear layer. `config` has the fields of `LoraConfig`."""
    multimodal = hasattr(AutoConfig.from_pretrained(model), "vision_config")
    kind = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    base = kind.from_pretrained(model, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of GPT-2's transposed layers, which peft handles
        adapted = get_peft_model(base, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | config))
        for name, parameter in adapted.named_parameters():
            if ".lora_" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * spread)
        adapted.save_pretrained(folder)
    return Path(folder)


def edit_adapter_config(folder, **fields):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
