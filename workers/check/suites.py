"""The whole check, and the short form that every start runs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import get_args

from sameseed.core.errors import SetupError
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.operands import Watermark
from sameseed.kernels.rounding import Rounding
from sameseed.workers.check.adapters import AdapterTrial
from sameseed.workers.check.attention import AttentionTrial, SinkTrial
from sameseed.workers.check.delta_rule import DeltaRuleTrial
from sameseed.workers.check.experts import ExpertsTrial, QuantizedExpertsTrial
from sameseed.workers.check.finding import Finding
from sameseed.workers.check.kernels import TRIALS, compare_kernels
from sameseed.workers.check.layers import MatmulTrial, ScaleTrial
from sameseed.workers.check.promise import FEWEST_PROMPT_TOKENS, Promise, mixed_requests
from sameseed.workers.check.quantized import QuantizedTrial
from sameseed.workers.check.shards import same_as_one_device
from sameseed.workers.check.trial import Trial, TrialShape
from sameseed.workers.model.decoder import Decoder

GPU_PROMPT = 600  # reaches the largest tiles, and more than one part of the attention
CPU_PROMPT = 100
REPLY = 12
STAND_IN_WATERMARK = Watermark((1, 2), 2**31, width=2, pad=True, history=8192, search_prompt=False)


def check_fully(
    decoder: Decoder, vocabulary: Vocabulary, watermark: Watermark | None, context: int
) -> Iterator[Finding]:
    if context < FEWEST_PROMPT_TOKENS + REPLY:
        raise SetupError(f"the check needs a max_model_len of at least {FEWEST_PROMPT_TOKENS + REPLY}")
    prompt = min(GPU_PROMPT if decoder.kernels.device.type == "cuda" else CPU_PROMPT, context - REPLY)
    shape = shape_of(decoder, rows=prompt // 2, context=prompt, vocabulary=vocabulary.size)
    yield from compare_kernels(decoder.kernels, decoder.dtype, shape)
    yield from _other_arithmetics(decoder, shape)
    if decoder.shard.count > 1:
        yield same_as_one_device(decoder, prompt)
    yield from check_replies(decoder, vocabulary, watermark, prompt)


def check_replies(
    decoder: Decoder, vocabulary: Vocabulary, watermark: Watermark | None, prompt: int
) -> Iterator[Finding]:
    # A prompt longer than every window would give pages back, and then nothing would be preempted.
    held = max(window or prompt for window in decoder.cache_bytes if window is not None)
    requests = mixed_requests(vocabulary, min(prompt, max(held, FEWEST_PROMPT_TOKENS)), REPLY, marked=True)
    return Promise(decoder, vocabulary, watermark or STAND_IN_WATERMARK, requests).all_findings()


def check_briefly(
    decoder: Decoder,
    vocabulary: Vocabulary,
    watermark: Watermark | None,
    context: int,
    adapters: bool = False,
) -> None:
    """Refuse to start on hardware that gives wrong numbers, or numbers that depend on the batch."""
    on_gpu = decoder.kernels.device.type == "cuda"
    rows, prompt = (24, GPU_PROMPT) if on_gpu else (3, 4)  # on a CPU every token delays the start
    shape = shape_of(decoder, rows=rows, context=prompt, vocabulary=vocabulary.size if on_gpu else 200)
    reply = min(2, context - 1)
    requests = mixed_requests(vocabulary, min(prompt, context - reply), reply, watermark is not None)[:2]

    def replies() -> Iterator[Finding]:
        promise = Promise(decoder, vocabulary, watermark, requests)
        yield from (promise.alone(), promise.from_graphs())
        if on_gpu:
            yield promise.overlapped()
        if decoder.shard.count > 1:
            yield same_as_one_device(decoder, prompt)

    trials = [trial for trial in TRIALS if _uses(decoder, trial, adapters)]
    kernels = compare_kernels(decoder.kernels, decoder.dtype, shape, batches=1, trials=trials)
    for finding in chain(kernels, replies()):
        if not finding.holds:
            raise SetupError(f"the start-up check failed: {finding}. `sameseed check` gives the whole report")


def _uses(decoder: Decoder, trial: type[Trial], adapters: bool) -> bool:
    """Kernels take long to compile, so a start tries only those that its model needs."""
    spec, quantized = decoder.spec, any(matrix.coding for matrix in decoder.layer_matrices)
    has_experts = any(layer.experts for layer in spec.layers)
    ropes = [layer.rope for layer in spec.layers if layer.rope]
    partial_or_growing = any(
        rope.query_growth or 2 * len(rope.frequencies) < spec.head_size for rope in ropes
    )
    return {
        QuantizedTrial: quantized,
        AdapterTrial: adapters,
        ExpertsTrial: has_experts,
        QuantizedExpertsTrial: has_experts and quantized,
        DeltaRuleTrial: any(layer.delta for layer in spec.layers),
        SinkTrial: spec.sinks or spec.value_norm or partial_or_growing,
        ScaleTrial: spec.layer_scales or spec.residual_scale != 1 or spec.logit_divisor != 1,
    }.get(trial, True)


def _other_arithmetics(decoder: Decoder, shape: TrialShape) -> Iterator[Finding]:
    """On a CPU, the kernels that the other values of `activations` would change."""
    if not decoder.kernels.arithmetic.startswith("numba"):
        return
    from sameseed.kernels.cpu import NumbaKernels

    trials = MatmulTrial, QuantizedTrial, QuantizedExpertsTrial, AttentionTrial
    for rounding in get_args(Rounding):
        if rounding != decoder.kernels.rounding:
            for finding in compare_kernels(NumbaKernels(2, rounding), decoder.dtype, shape, trials=trials):
                yield replace(finding, subject=f"{rounding} {finding.subject}")


def shape_of(decoder: Decoder, *, rows: int, context: int, vocabulary: int) -> TrialShape:
    spec = decoder.spec
    widest = max(spec.layers, key=lambda layer: layer.head_size)
    return TrialShape(
        rows=rows,
        width=spec.width,
        outputs=spec.qkv_width,
        heads=spec.heads,
        kv_heads=widest.kv_heads or spec.kv_heads,
        head_size=widest.head_size or spec.head_size,
        context=context,
        vocabulary=vocabulary,
    )
