"""From settings and a checkpoint to an engine that is ready for requests."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.fingerprint import check_expected, fingerprint
from sameseed.core.settings import Settings
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.core.watermark import read_keys
from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Watermark
from sameseed.workers.check.suites import check_briefly
from sameseed.workers.engine import Engine
from sameseed.workers.kernel_choice import choose_kernels, faster_arithmetic
from sameseed.workers.model.configs import spec_of
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.formats import open_weights
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.quantizing import BITS, QuantizingWeights
from sameseed.workers.model.shard import Shard
from sameseed.workers.model.spec import by_field_number
from sameseed.workers.running.sizing import choose_sizes, expects_adapters

logger = logging.getLogger(__name__)

_WHOLE_HISTORY = 2**31 - 1


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Undo the global settings that a program which embeds the engine may have changed."""
    theirs = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.inference_mode(False):  # its tensors would be read-only elsewhere
            yield
    finally:
        torch.set_default_dtype(theirs)


@torch_defaults()
def load_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    progress: Callable[[str], None] = lambda _: None,
    shard: Shard | None = None,
) -> Engine:
    context = checkpoint.context_length(settings.max_model_len)
    if settings.kv_cache_tokens is not None and settings.kv_cache_tokens < context:
        raise SetupError(
            f"kv_cache_tokens is {settings.kv_cache_tokens}, below the max_model_len of {context}"
        )
    watermark = watermark_of(settings)

    progress("loading the weights")
    vocabulary = Vocabulary.of(checkpoint)
    decoder = load_model(settings, checkpoint, context, shard=shard)
    if vocabulary.size > decoder.spec.logits:
        raise SetupError(f"the tokenizer has {vocabulary.size} tokens, and the model {decoder.spec.logits}")

    system_fingerprint = fingerprint_of(settings, checkpoint, decoder)
    check_expected(settings, system_fingerprint)

    if decoder.shard.rank == 0 and (advice := faster_arithmetic(settings, decoder)):
        logger.info(advice)
    progress("compiling and checking the kernels")
    check_briefly(decoder, vocabulary, watermark, context, expects_adapters(settings))

    sizes = choose_sizes(settings, decoder, context)
    engine = Engine(decoder, vocabulary, sizes, watermark, system_fingerprint)
    engine.runner.warm_up(expects_adapters(settings))
    return engine


def fingerprint_of(settings: Settings, checkpoint: Checkpoint, decoder: Decoder) -> str:
    return fingerprint(
        settings,
        checkpoint,
        device=decoder.kernels.device.type,
        kernels=decoder.kernels.arithmetic,
        dtype=str(decoder.dtype),
        spec=by_field_number(decoder.spec),
    )


def watermark_of(settings: Settings) -> Watermark | None:
    keys = read_keys(settings)
    if not keys:
        return None
    search_prompt = settings.watermark_dedup == "all"
    history = min(settings.watermark_history or _WHOLE_HISTORY, _WHOLE_HISTORY)
    return Watermark(
        keys=(keys[0], keys[-1]),
        second_key_below=round(settings.watermark_alpha * 2**32) if len(keys) == 2 else 0,
        width=settings.watermark_context_width,
        pad=settings.watermark_short_context == "pad" and not search_prompt,
        history=0 if settings.watermark_dedup == "none" else history,
        search_prompt=search_prompt,
    )


def load_model(
    settings: Settings,
    checkpoint: Checkpoint,
    context: int,
    kernels: Kernels | None = None,
    shard: Shard | None = None,
) -> Decoder:
    spec, stored = spec_of(checkpoint, context), open_weights(checkpoint)
    weights = QuantizingWeights(stored, BITS[settings.quantize]) if settings.quantize else stored
    kernels = kernels or choose_kernels(settings, weights.integer_coded)
    if 0 < spec.learned_positions < context:
        raise SetupError(f"the model has {spec.learned_positions} positions: set max_model_len to no more")
    dtype = weights.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if (
        checkpoint.config["model_type"].startswith("gemma")
        and kernels.activation_dtype(dtype) == torch.float16
    ):
        raise SetupError("Gemma's activations overflow float16: set dtype to bfloat16")
    try:
        decoder = load_decoder(spec, weights, kernels, context, dtype, shard)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"the weights of {checkpoint.name!r} do not fit in the GPU's memory: "
            "tensor_parallel_size splits them among several"
        ) from error
    stored.check_all_taken()
    return decoder
