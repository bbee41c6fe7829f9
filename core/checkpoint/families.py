"""The supported model families. The check needs only config.json: no weights, and no heavy import."""

from typing import Any

from sameseed.core.checkpoint.files import CONFIG
from sameseed.core.errors import SetupError

FAMILIES = ("llama", "mistral", "ministral", "qwen2", "qwen3", "gemma2", "gemma3", "gemma3_text", "gpt2")


def check_supported(config: dict[str, Any]) -> None:
    family = config.get("model_type")
    if family not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise SetupError(f"{CONFIG}: model_type: the family {family!r} is not supported; these are: {known}")
