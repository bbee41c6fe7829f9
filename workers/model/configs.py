"""From a checkpoint's config to its spec. transformers knows each family's defaults."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.checkpoint.families import check_supported
from sameseed.core.checkpoint.files import CONFIG, one_line
from sameseed.core.checkpoint.gguf.checkpoint import GgufCheckpoint
from sameseed.core.checkpoint.staging import load_staged
from sameseed.core.errors import SetupError
from sameseed.kernels.operands import MAX_HEAD_SIZE
from sameseed.workers.model.families import DESCRIPTIONS
from sameseed.workers.model.families.refusal import refusal
from sameseed.workers.model.families.rope import choose_longrope_factors
from sameseed.workers.model.formats.gguf_weights import GgufWeights
from sameseed.workers.model.spec import LayerSpec, ModelSpec


def spec_of(checkpoint: Checkpoint, context: int = 0) -> ModelSpec:
    """`context` is the length that will be served, which chooses longrope's factors."""
    check_supported(checkpoint.config)
    if isinstance(checkpoint, GgufCheckpoint):
        return _gguf_spec(checkpoint, context)
    return load_staged(checkpoint.folder, (CONFIG,), partial(_read_spec, context=context), CONFIG)


def _gguf_spec(checkpoint: GgufCheckpoint, context: int) -> ModelSpec:
    from transformers import AutoConfig

    try:
        spec = _checked_spec(AutoConfig.for_model(**deepcopy(checkpoint.config)), context)
    except Exception as error:  # transformers' checks raise errors of many kinds
        problem = one_line(error).removeprefix(f"{CONFIG}: ")
        raise SetupError(f"{checkpoint.path}, read as a {CONFIG}: {problem}") from error
    return GgufWeights(checkpoint).completed(spec, context)


def _read_spec(folder: Path, context: int) -> ModelSpec:
    from transformers import AutoConfig

    whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    spec = _checked_spec(whole.get_text_config(), context)
    # A multimodal model may tie its head in the outer config alone. Gemma 3 was released without this rule.
    return replace(spec, tied=True) if whole.tie_word_embeddings and whole.model_type != "gemma3" else spec


def _checked_spec(config: Any, context: int) -> ModelSpec:
    if config.model_type not in DESCRIPTIONS:
        raise refusal("model_type", f"the text model {config.model_type!r} is not supported")
    if getattr(config, "is_causal", True) is False:
        raise refusal("is_causal", "a model that attends to later tokens cannot generate")
    choose_longrope_factors(config, context)
    spec = DESCRIPTIONS[config.model_type](config)
    if all(layer.delta for layer in spec.layers):
        raise refusal("layer_types", "a model without any attention layer is not supported")
    for layer in set(spec.layers):
        _check_layer(spec, layer)
    return spec


def _check_layer(spec: ModelSpec, layer: LayerSpec) -> None:
    size, kv_heads = layer.head_size or spec.head_size, layer.kv_heads or spec.kv_heads
    if not 0 < size <= MAX_HEAD_SIZE or size % 2:
        raise refusal(
            "n_embd / n_head" if spec.style == "gpt2" else "head_dim, or hidden_size / num_attention_heads",
            f"the head size is {size}; it must be even and at most {MAX_HEAD_SIZE}",
        )
    if spec.heads % kv_heads:
        raise refusal(
            "num_attention_heads and num_key_value_heads",
            f"{spec.heads} query heads cannot share {kv_heads} key heads evenly",
        )
    if (experts := layer.experts) and not 0 < experts.chosen <= experts.count:
        raise refusal(
            "num_experts_per_tok or top_k_experts",
            f"a token cannot take {experts.chosen} of {experts.count} experts",
        )
