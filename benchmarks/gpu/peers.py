"""The matmul beside cuBLAS, attention beside torch's SDPA, and the sampler beside transformers'."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.scale import Scale
from benchmarks.gpu.tables import print_table, verdict
from benchmarks.gpu.timing import replayed_seconds, seconds
from harness.synthetic import Controls, FourBitWeights, SamplerOperands, batch_for
from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Attention, Matrix
from sameseed.workers.model.weights import RandomWeights

COPIES = 6  # one timing runs through this many layers' KV pages, or it would measure the L2 cache
PLAIN = Controls(
    top_k=0, top_p=1, min_p=0, repetition=1, frequency=0, presence=0, bias=False, watermark=False
)


def compare(kernels: Kernels, scale: Scale) -> None:
    print_table(
        ["Matmul", "sameseed, us", "cuBLAS, us", "Speed", "Target", "With 4-bit weights, us", "Speed"],
        _matmuls(kernels, scale),
    )
    attentions = [(scale.sequences, scale.context, 1), (1, scale.prompt, 1), (1, scale.prompt, scale.prompt)]
    print_table(
        ["Attention", "sameseed, us", "SDPA on unpaged keys, us", "Speed"],
        (_attention(kernels, scale, *case) for case in attentions),
    )
    samplers = {
        "every control": Controls(),
        "top-p alone": replace(PLAIN, top_p=0.9),
        "temperature alone": PLAIN,
    }
    print_table(
        [f"Sampler, {scale.sequences} rows", "sameseed, us", "transformers, us", "Speed"],
        (_row(case, *sampler_seconds(kernels, scale, controls)) for case, controls in samplers.items()),
    )


class MatmulCase(NamedTuple):
    name: str
    x: Tensor
    dense: list[Matrix]
    four_bit: list[Matrix]
    out: Tensor


def matmul_cases(kernels: Kernels, scale: Scale) -> Iterator[MatmulCase]:
    spec, normal = scale.spec, partial(_normal, kernels)
    shapes = {
        "qkv": (spec.qkv_width, spec.width),
        "out": (spec.width, spec.heads * spec.head_size),
        "up": (2 * spec.mlp_width, spec.width),
        "down": (spec.width, spec.mlp_width),
        "head": (spec.logits, spec.width),
    }

    def copies(weights: type[RandomWeights], shape: tuple[int, int]) -> list[Matrix]:
        source = weights(torch.bfloat16, kernels.device)
        matrices = [kernels.pack(source.take("", *shape))]
        while len(matrices) * matrices[0].nbytes < scale.uncached_bytes:
            matrices.append(kernels.pack(source.take("", *shape)))
        return matrices

    for name, (outputs, inputs) in shapes.items():
        dense, four_bit = (copies(weights, (outputs, inputs)) for weights in (RandomWeights, FourBitWeights))
        for rows in scale.matmul_rows:
            if name != "head" or rows <= 4 * scale.sequences:  # the head has a row for each sequence
                x, out = normal(rows, inputs), normal(rows, outputs)
                yield MatmulCase(f"{name}, {rows} rows", x, dense, four_bit, out)


def _matmuls(kernels: Kernels, scale: Scale) -> Iterator[list[str]]:
    for case, x, dense, four_bit, out in matmul_cases(kernels, scale):
        ours, quantized, cublas = replayed_seconds(
            kernels,
            [partial(kernels.matmul, x, weight, out) for weight in dense],
            [partial(kernels.matmul, x, weight, out) for weight in four_bit],
            [partial(torch.mm, x, weight.data.T, out=out) for weight in dense],
        )
        met = verdict("85%", cublas / ours >= 0.85)
        yield [*_row(case, ours, cublas), met, f"{quantized * 1e6:.1f}", f"{cublas / quantized:.0%}"]


def _attention(kernels: Kernels, scale: Scale, sequences: int, context: int, new: int) -> list[str]:
    spec, normal = scale.spec, partial(_normal, kernels)
    attention = Attention(spec.heads, spec.kv_heads, spec.head_size, spec.attention_scale)
    batch = batch_for(sequences, context, new, scale.vocabulary, kernels.device)
    qkv, out = normal(sequences * new, spec.qkv_width), normal(sequences * new, spec.heads * spec.head_size)
    queries = normal(sequences, spec.heads, new, spec.head_size)
    sdpa = partial(functional.scaled_dot_product_attention, queries, is_causal=new > 1, enable_gqa=True)
    ours, theirs = [], []
    for _ in range(COPIES):
        cache = kernels.kv_cache(len(batch.pages), spec.kv_heads, spec.head_size, qkv.dtype)
        cache.keys.normal_()
        cache.values.normal_()
        ours.append(partial(kernels.attend, qkv, attention, batch, cache, out))
        theirs.append(partial(sdpa, *normal(2, sequences, spec.kv_heads, context, spec.head_size)))
    return _row(f"{sequences} x {new} queries, {context} keys", *replayed_seconds(kernels, ours, theirs))


def sampler_seconds(kernels: Kernels, scale: Scale, controls: Controls) -> list[float]:
    """Ours, and that of transformers."""
    operands = SamplerOperands(scale.sequences, scale.vocabulary, scale.context, controls, kernels.device)
    logits = 3 * torch.randn(scale.sequences, scale.spec.logits, device=kernels.device)
    ours = partial(kernels.sample, logits, operands.rows, operands.tables, operands.watermark, operands.out)
    theirs = _transformers_sampler(logits[:, : scale.vocabulary], operands, controls)
    return seconds(kernels, kernels.capture(ours), theirs)


def _transformers_sampler(
    logits: Tensor, operands: SamplerOperands, controls: Controls
) -> Callable[[], Tensor]:
    """It has no frequency or presence penalty and no such watermark, so it does less than ours."""
    import transformers

    processors = [transformers.TemperatureLogitsWarper(controls.temperature)]
    if controls.repetition != 1:
        processors.insert(0, transformers.RepetitionPenaltyLogitsProcessor(controls.repetition))
    if controls.top_k:
        processors.append(transformers.TopKLogitsWarper(controls.top_k))
    if controls.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(controls.top_p))
    if controls.min_p:
        processors.append(transformers.MinPLogitsWarper(controls.min_p))
    history = operands.tables.history.long()

    def sample() -> Tensor:
        scores = logits + operands.tables.biases if controls.bias else logits
        for processor in processors:
            scores = processor(history, scores)
        return torch.multinomial(scores.softmax(dim=-1), 1)

    return sample


def _row(case: str, ours: float, theirs: float) -> list[str]:
    return [case, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.0%}"]


def _normal(kernels: Kernels, *size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device=kernels.device)
