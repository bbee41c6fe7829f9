"""A model in the shape of Qwen3-8B, and the inputs of its steps."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from sameseed.kernels.operands import (
    NONE,
    PAGE_TOKENS,
    TOP_LOGPROBS,
    Batch,
    Commits,
    KVCache,
    Real,
    Rows,
    Samples,
    SlotTables,
    Watermark,
    Whole,
)
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.spec import LayerSpec, ModelSpec, Rope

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


@dataclass(frozen=True, kw_only=True)
class Scale:
    spec: ModelSpec = QWEN3_8B
    dtype: torch.dtype = torch.bfloat16
    vocabulary: int = QWEN3_TOKENS
    sequences: int = 64  # of the decoding step that the targets are about
    context: int = 1024  # of each of them
    prompt: int = 4096
    matmul_rows: tuple[int, ...] = (1, 16, 64, 256, 1024, 4096)
    copy_bytes: int = 1 << 30  # with which the memory's bandwidth is measured
    repeats: int = 20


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


def filled_caches(decoder: Decoder, batch: Batch) -> list[KVCache]:
    caches = decoder.new_caches(len(batch.pages))
    for cache in caches:
        cache.keys.normal_()
        cache.values.normal_()
    return caches


class Sampling:
    """One sampler row for each of `rows` slots, halfway through their replies."""

    def __init__(self, scale: Scale, rows: int, controls: Controls, device: torch.device) -> None:
        self.watermark = WATERMARK if controls.watermark else None
        self.tables = slot_tables(scale, rows, controls, device)
        each, absent = integers(torch.arange(rows), device), integers([NONE] * rows, device)
        positions = integers([scale.context // 2] * rows, device)
        self.rows = Rows(each, each, positions, absent[:, None], absent, absent, absent, absent)
        self.commits = Commits(each, positions, each)

        def empty(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(rows, *size, dtype=dtype, device=device)

        real = torch.float32
        self.out = Samples(
            empty(), empty(), empty(dtype=real), empty(), empty(TOP_LOGPROBS), empty(TOP_LOGPROBS, dtype=real)
        )


def slot_tables(scale: Scale, slots: int, controls: Controls, device: torch.device) -> SlotTables:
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
    wholes[:, Whole.PROMPT_LENGTH] = scale.context // 2
    wholes[:, Whole.WATERMARKING] = controls.watermark
    history = torch.randint(scale.vocabulary, (slots, scale.context))
    counts = torch.zeros(slots, scale.vocabulary, dtype=torch.int32).scatter_(1, history, 1)
    bias = torch.randn(1, scale.vocabulary).masked_fill(torch.rand(scale.vocabulary) < 0.4, -torch.inf)
    return SlotTables(
        reals=torch.tensor([[float(reals[column]) for column in Real]] * slots).to(device),
        wholes=integers(wholes, device),
        history=integers(history, device),
        counts=counts.to(device),
        in_prompt=integers(torch.randint(2, (slots, math.ceil(scale.vocabulary / 32))), device),
        biases=bias.to(device),
    )


class DecodingStep:
    """The kernel calls of one engine step in which each sequence gets a token."""

    def __init__(self, decoder: Decoder, scale: Scale, sequences: int) -> None:
        self.decoder, device = decoder, decoder.kernels.device
        self.batch = batch_for(sequences, scale.context, 1, scale.vocabulary, device)
        self.caches = filled_caches(decoder, self.batch)
        self.activations = decoder.new_activations(sequences)
        self.logits = torch.empty(sequences, decoder.spec.logits, device=device)
        self.sampling = Sampling(scale, sequences, Controls(), device)

    def __call__(self) -> None:
        self.decoder.kernels.commit(self.sampling.commits, self.sampling.tables)
        self.decoder.read(self.batch, self.caches, self.activations)
        self.decoder.predict(self.sampling.rows.sources, self.activations, self.logits)
        self.sample()

    def sample(self) -> None:
        sampling = self.sampling
        self.decoder.kernels.sample(
            self.logits, sampling.rows, sampling.tables, sampling.watermark, sampling.out
        )

    @property
    def bytes_read(self) -> int:
        """At the least: each weight but the embedding table, and each key and value."""
        decoder = self.decoder
        lookups = 0 if decoder.embedding is decoder.head else decoder.embedding.data.nbytes
        return decoder.weight_bytes - lookups + sum(2 * cache.keys.nbytes for cache in self.caches)
