"""The architectures that a GGUF file may have, and what llama.cpp's converter does to each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from sameseed.core.checkpoint.files import Json
from sameseed.core.checkpoint.gguf import family_fields as fields
from sameseed.core.checkpoint.gguf.header import Header
from sameseed.core.checkpoint.gguf.keys import Keys
from sameseed.core.errors import SetupError


@dataclass(frozen=True)
class Architecture:
    model_type: str  # unless `own_fields` gives another
    own_fields: Callable[[Keys, fields.Tensors], Json] = fields.nothing
    has_experts: bool = False  # or may have
    paired_rotary: bool = False  # the rows of a query or key head alternate between its two halves
    offset_norms: bool = False  # the norms' weights have the family's offset added
    transposed: bool = False  # the layers' matrices were [inputs, outputs]
    gated_queries: bool = False  # the queries' matrix holds a gate for each of them too
    alternating_values: bool = False  # Gated DeltaNet's value heads take the key heads in turn
    needed_keys: tuple[str, ...] = ()  # whose usual default would be wrong for it
    needed_tensors: tuple[str, ...] = ()  # whose absence the loader would not notice
    scaling_keys: tuple[str, ...] = ()  # under `rope.scaling`, which only it applies


_EXPERT_KEYS = ("expert_count", "expert_used_count", "expert_feed_forward_length")
_SHARED_EXPERT_KEYS = (*_EXPERT_KEYS, "expert_shared_feed_forward_length")
_DELTA_KEYS = (
    *("ssm.conv_kernel", "ssm.group_count", "ssm.time_step_rank", "ssm.state_size", "ssm.inner_size"),
    "rope.dimension_count",
)
_GRANITE = Architecture("granite", fields.granite, has_experts=True, paired_rotary=True)
_HYBRID = Architecture(
    "qwen3_next",
    fields.qwen_hybrid,
    has_experts=True,
    offset_norms=True,
    gated_queries=True,
    needed_keys=(*_DELTA_KEYS, *_SHARED_EXPERT_KEYS),
)

ARCHITECTURES = {
    "llama": Architecture("llama", fields.llama, has_experts=True, paired_rotary=True),  # Mistral, Mixtral
    "mistral3": Architecture(
        "ministral3", fields.mistral3, paired_rotary=True, scaling_keys=("yarn_log_multiplier",)
    ),
    "smollm3": Architecture("smollm3", fields.smollm3, paired_rotary=True),
    "phi3": Architecture("phi3", fields.phi3, scaling_keys=("attn_factor",)),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture(
        "qwen2_moe", fields.qwen2_moe, has_experts=True, needed_keys=_SHARED_EXPERT_KEYS
    ),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", fields.qwen3_moe, has_experts=True, needed_keys=_EXPERT_KEYS),
    "qwen3next": _HYBRID,
    "qwen35": replace(
        _HYBRID,
        model_type="qwen3_5_text",
        has_experts=False,
        alternating_values=True,
        needed_keys=_DELTA_KEYS,
    ),
    "qwen35moe": replace(_HYBRID, model_type="qwen3_5_moe_text", alternating_values=True),
    "gemma2": Architecture("gemma2", fields.gemma2, offset_norms=True),
    "gemma3": Architecture("gemma3_text", fields.gemma3, offset_norms=True, needed_keys=("rope.freq_base",)),
    "gemma4": Architecture(
        "gemma4_text",
        fields.gemma4,
        has_experts=True,
        needed_keys=("rope.freq_base", "attention.sliding_window", "attention.sliding_window_pattern"),
        needed_tensors=("rope_freqs.weight",),
    ),
    "gpt2": Architecture("gpt2", transposed=True),
    "gpt-oss": Architecture(
        "gpt_oss", fields.gpt_oss, has_experts=True, needed_keys=(*_EXPERT_KEYS, "attention.sliding_window")
    ),
}


def architecture_of(header: Header, path: Path) -> str:
    name = str(header.keys.get("general.architecture"))
    if header.keys.get("general.type") == "adapter":
        raise SetupError(f"{path} is a LoRA adapter, not a whole model: merge it with llama-export-lora")
    if name not in ARCHITECTURES:
        raise SetupError(
            f"{path}: general.architecture: {name!r:.80} is not supported{_cause(header, name)}; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )
    if header.under("prism.hadamard"):
        raise SetupError(f"{path}: prism.hadamard: weights that are stored rotated are not supported")
    return name


def _cause(header: Header, name: str) -> str:
    if header.keys.get(f"{name}.attention.kv_lora_rank"):
        return ", since it has latent attention"
    if any(tensor.endswith(".ssm_d") for tensor in header.tensors):  # which Gated DeltaNet lacks
        return ", since it has Mamba layers"
    return ""
