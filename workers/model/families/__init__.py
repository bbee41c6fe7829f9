"""A short description of each family: a function from its transformers config to a spec."""

from collections.abc import Callable
from typing import Any

from sameseed.workers.model.families import gemma, gpt, granite, llama, qwen
from sameseed.workers.model.spec import ModelSpec

DESCRIPTIONS: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.ministral,
    "ministral3": llama.ministral3,
    "mixtral": llama.mixtral,
    "phi3": llama.phi3,
    "smollm3": llama.smollm3,
    "qwen2": qwen.qwen2,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen.qwen3_next,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "gpt2": gpt.gpt2,
    "gpt_oss": gpt.gpt_oss,
}
