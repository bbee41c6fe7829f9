"""The whole check, and the short form that every start runs."""

from collections.abc import Iterator
from itertools import chain

from sameseed.core.errors import SetupError
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.operands import Watermark
from sameseed.workers.check.finding import Finding
from sameseed.workers.check.kernels import TRIALS, compare_kernels
from sameseed.workers.check.promise import FEWEST_PROMPT_TOKENS, Promise, mixed_requests
from sameseed.workers.check.quantized import QuantizedTrial
from sameseed.workers.check.trial import TrialShape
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
    requests = mixed_requests(vocabulary, prompt, REPLY, marked=True)
    yield from Promise(decoder, vocabulary, watermark or STAND_IN_WATERMARK, requests).all_findings()


def check_briefly(
    decoder: Decoder, vocabulary: Vocabulary, watermark: Watermark | None, context: int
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

    # The quantized kernels take long to compile, so only a model that uses them waits for that.
    quantized = any(matrix.coding for matrix in decoder.layer_matrices)
    trials = [trial for trial in TRIALS if quantized or trial is not QuantizedTrial]
    kernels = compare_kernels(decoder.kernels, decoder.dtype, shape, batches=1, trials=trials)
    for finding in chain(kernels, replies()):
        if not finding.holds:
            raise SetupError(f"the start-up check failed: {finding}. `sameseed check` gives the whole report")


def shape_of(decoder: Decoder, *, rows: int, context: int, vocabulary: int) -> TrialShape:
    spec = decoder.spec
    return TrialShape(
        rows=rows,
        width=spec.width,
        outputs=spec.qkv_width,
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_size=spec.head_size,
        context=context,
        vocabulary=vocabulary,
    )
