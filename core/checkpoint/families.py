"""The supported model families. The check needs only config.json: no weights, and no heavy import."""

from typing import Any

from sameseed.core.checkpoint.files import CONFIG
from sameseed.core.errors import SetupError

TEXT_FAMILIES = (
    *("llama", "mistral", "ministral", "ministral3", "mixtral", "phi3", "smollm3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    *("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
    *("granite", "granitemoe", "granitemoehybrid", "gpt2", "gpt_oss"),
)
# Multimodal models, of which the text model is served.
FAMILIES = (*TEXT_FAMILIES, "mistral3", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified")


def check_supported(config: dict[str, Any]) -> None:
    text = config | (config.get("text_config") or {})
    if text.get("kv_lora_rank"):
        raise SetupError(f"{CONFIG}: kv_lora_rank: latent attention is not supported")
    for family in (config.get("model_type"), text.get("model_type")):
        if family not in FAMILIES:
            has_mamba = any(name.startswith(("mamba_", "ssm_")) for name in text)
            cause = ", since it has Mamba layers" if has_mamba else ""
            raise SetupError(
                f"{CONFIG}: model_type: the family {family!r} is not supported{cause}; "
                f"these are: {', '.join(sorted(FAMILIES))}"
            )
    kinds = set(text.get("layer_types") or text.get("layers_block_type") or ["mamba"])
    if text["model_type"] == "granitemoehybrid" and kinds - {"attention", "full_attention"}:
        raise SetupError(
            f"{CONFIG}: layer_types: Mamba layers are not supported, only a Granite that has none"
        )
