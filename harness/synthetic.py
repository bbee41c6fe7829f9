"""Models with random weights, in the shape of Qwen3-8B or of a toy, and operands for their kernels."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import (
    NONE,
    PAGE_TOKENS,
    TOP_LOGPROBS,
    Batch,
    Real,
    Rows,
    Samples,
    SlotTables,
    Watermark,
    Whole,
)
from sameseed.kernels.quantized import Coding, Grid, Quantized, Weight
from sameseed.workers.check.trial import TrialShape
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.spec import LayerSpec, ModelSpec, Rope
from sameseed.workers.model.weights import RandomWeights

QWEN3_8B = ModelSpec(
    logits=151936,
    width=4096,
    mlp_width=12288,
    heads=32,
    kv_heads=8,
    head_size=128,
    layers=(LayerSpec(Rope(tuple(1e6 ** (-pair / 64) for pair in range(64)))),) * 36,
    norm_eps=1e-6,
    attention_scale=128**-0.5,
    head_norms=True,
)
QWEN3_TOKENS = 151669  # the tokenizer has fewer than the model has logits
WATERMARK = Watermark((42, 43), 2**32 // 10, width=4, pad=False, history=8192, search_prompt=False)
QWEN3_TRIAL = TrialShape(
    rows=300,
    width=4096,
    outputs=6144,
    heads=32,
    kv_heads=8,
    head_size=128,
    context=5000,
    vocabulary=QWEN3_TOKENS,
)
TOY = ModelSpec(
    logits=130,
    width=24,
    mlp_width=20,
    heads=2,
    kv_heads=1,
    head_size=8,
    layers=(LayerSpec(Rope((1, 0.1, 0.01, 0.001))),),
    norm_eps=1e-6,
    attention_scale=0.4,
    head_norms=True,
)


class FourBitWeights(RandomWeights):
    """Each matrix is in the form of Q4_0."""

    def take(self, name: str, *shape: int) -> Weight:
        if len(shape) != 2:
            return super().take(name, *shape)
        (outputs, inputs), drawn = shape, {"generator": self._generator, "device": self._generator.device}
        codes = torch.randint(1, 16, shape, dtype=torch.uint8, **drawn)  # their values have a mean of zero
        scales = (0.5 + torch.rand(outputs, math.ceil(inputs / 32), **drawn)) / (4.5 * math.sqrt(inputs))
        return Quantized(codes, Coding(table=tuple(range(-8, 8)), scale=(Grid(scales.half(), 32),)))


def random_decoder(
    kernels: Kernels,
    spec: ModelSpec = TOY,
    context: int = 128,
    dtype: torch.dtype = torch.float32,
    weights: type[RandomWeights] = RandomWeights,
) -> Decoder:
    return load_decoder(spec, weights(dtype, kernels.device), kernels, context)


def vocabulary_of(size: int) -> Vocabulary:
    return Vocabulary([b"%d " % token for token in range(size)])


@dataclass(frozen=True, kw_only=True)
class Controls:
    """The sampler's settings. By default every one is on."""

    temperature: float = 0.8
    top_k: int = 50
    top_p: float = 0.9
    min_p: float = 0.02
    repetition: float = 1.2
    frequency: float = 0.3
    presence: float = 0.2
    bias: bool = True
    watermark: bool = True


def integers(values: list[int] | Tensor, device: torch.device) -> Tensor:
    return torch.as_tensor(values).to(device, torch.int32)


def batch_for(sequences: int, context: int, new_tokens: int, vocabulary: int, device: torch.device) -> Batch:
    """The last `new_tokens` of each sequence. Pages are scattered, as in a pool long in use."""
    each = math.ceil(context / PAGE_TOKENS)
    pages = torch.randperm(sequences * each).view(sequences, each)
    positions = torch.arange(context - new_tokens, context)
    places = pages[:, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
    return Batch(
        tokens=integers(torch.randint(vocabulary, (sequences * new_tokens,)), device),
        positions=integers(positions.repeat(sequences), device),
        places=integers(places.flatten(), device),
        token_starts=integers([0, *accumulate([new_tokens] * sequences)], device),
        page_starts=integers(torch.arange(sequences) * each, device),
        pages=integers(pages.flatten(), device),
    )


class SamplerOperands:
    """One sampler row for each of `rows` slots, halfway through their replies."""

    def __init__(
        self, rows: int, vocabulary: int, context: int, controls: Controls, device: torch.device
    ) -> None:
        self.watermark = WATERMARK if controls.watermark else None
        self.tables = slot_tables(rows, vocabulary, context, controls, device)
        each, absent = integers(torch.arange(rows), device), integers([NONE] * rows, device)
        positions = integers([context // 2] * rows, device)
        self.rows = Rows(
            each, each, positions, absent[:, None], absent, absent.clone(), each * 0, absent, absent
        )

        def empty(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(rows, *size, dtype=dtype, device=device)

        real = torch.float32
        self.out = Samples(
            empty(), empty(), empty(dtype=real), empty(), empty(TOP_LOGPROBS), empty(TOP_LOGPROBS, dtype=real)
        )


def slot_tables(
    slots: int, vocabulary: int, context: int, controls: Controls, device: torch.device
) -> SlotTables:
    reals = {
        Real.TEMPERATURE: controls.temperature,
        Real.TOP_P: controls.top_p,
        Real.LOG_MIN_P: math.log(controls.min_p) if controls.min_p else -math.inf,
        Real.REPETITION: controls.repetition,
        Real.FREQUENCY: controls.frequency,
        Real.PRESENCE: controls.presence,
    }
    wholes = torch.randint(2**31, (slots, len(Whole)))
    wholes[:, Whole.TOP_K] = controls.top_k
    wholes[:, Whole.BIAS_ROW] = 0 if controls.bias else NONE
    wholes[:, Whole.PROMPT_LENGTH] = context // 2
    wholes[:, Whole.WATERMARKING] = controls.watermark
    history = torch.randint(vocabulary, (slots, context))
    counts = torch.zeros(slots, vocabulary, dtype=torch.int32).scatter_(1, history, 1)
    bias = torch.randn(1, vocabulary).masked_fill(torch.rand(vocabulary) < 0.4, -torch.inf)
    return SlotTables(
        reals=torch.tensor([[float(reals[column]) for column in Real]] * slots).to(device),
        wholes=integers(wholes, device),
        history=integers(history, device),
        counts=counts.to(device),
        in_prompt=integers(torch.randint(2, (slots, math.ceil(vocabulary / 32))), device),
        biases=bias.to(device),
    )
