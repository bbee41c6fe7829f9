"""Each comparison, as the rows of a table."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.gpu.workload import Controls, DecodingStep, Sampling, Scale, batch_for, filled_caches
from sameseed.kernels.interface import Step
from sameseed.kernels.operands import Matrix
from sameseed.workers.model.decoder import Decoder

LAYERS = 8  # one timing runs through this many layers' tensors, or it would measure the L2 cache
CALLS = 5  # between two waits for the device
CHANCE_ONLY = Controls(
    top_k=0, top_p=1, min_p=0, repetition=1, frequency=0, presence=0, bias=False, watermark=False
)


@dataclass(frozen=True)
class Result:
    case: str
    seconds: float
    peer_seconds: float
    target: float | None = None  # the largest ratio of the two that meets it


class Bench:
    def __init__(self, decoder: Decoder, scale: Scale) -> None:
        self.decoder, self.kernels, self.scale = decoder, decoder.kernels, scale
        self.device = decoder.kernels.device

    def matmul(self) -> Iterator[Result]:
        layers = self.decoder.layers[:LAYERS]
        weights = {name: [getattr(layer, name) for layer in layers] for name in ("qkv", "out", "up", "down")}
        for name, matrices in (weights | {"head": [self.decoder.head]}).items():
            for rows in self.scale.matmul_rows:
                yield self._matmul(f"{name}, {rows} rows", rows, matrices)

    def _matmul(self, case: str, rows: int, matrices: list[Matrix]) -> Result:
        x, out = self._normal(rows, matrices[0].inputs), self._normal(rows, matrices[0].outputs)
        ours = [partial(self.kernels.matmul, x, matrix, out) for matrix in matrices]
        cublas = [partial(torch.mm, x, matrix.data.T, out=out) for matrix in matrices]
        return Result(case, self._replayed(*ours), self._replayed(*cublas), target=1 / 0.85)

    def attention(self) -> Iterator[Result]:
        scale = self.scale
        yield self._attention(scale.sequences, scale.context, 1)
        yield self._attention(1, scale.prompt, 1)
        yield self._attention(1, scale.prompt, scale.prompt)

    def _attention(self, sequences: int, context: int, new: int) -> Result:
        decoder = replace(self.decoder, layers=self.decoder.layers[:LAYERS])
        spec, attention = decoder.spec, decoder.layers[0].attention
        batch = batch_for(sequences, context, new, self.scale.vocabulary, self.device)
        qkv, out = (
            self._normal(sequences * new, width) for width in (spec.qkv_width, spec.heads * spec.head_size)
        )
        ours = [
            partial(self.kernels.attend, qkv, attention, batch, cache, out)
            for cache in filled_caches(decoder, batch)
        ]

        queries = self._normal(sequences, spec.heads, new, spec.head_size)
        sdpa = partial(functional.scaled_dot_product_attention, queries, is_causal=new > 1, enable_gqa=True)
        peers = [
            partial(sdpa, *self._normal(2, sequences, spec.kv_heads, context, spec.head_size)) for _ in ours
        ]
        case = f"{sequences} x {new} queries, {context} keys"
        return Result(case, self._replayed(*ours), self._replayed(*peers))

    def sampler(self) -> Iterator[Result]:
        yield self._sampler("every control", Controls())
        yield self._sampler("top-p alone", replace(CHANCE_ONLY, top_p=0.9))
        yield self._sampler("temperature alone", CHANCE_ONLY)

    def _sampler(self, case: str, controls: Controls) -> Result:
        sampling = Sampling(self.scale, self.scale.sequences, controls, self.device)
        logits = 3 * self._normal(self.scale.sequences, self.decoder.spec.logits).float()
        ours = partial(
            self.kernels.sample, logits, sampling.rows, sampling.tables, sampling.watermark, sampling.out
        )
        peer = transformers_sampler(logits[:, : self.scale.vocabulary], sampling, controls)
        return Result(case, self._replayed(ours), self._seconds(peer))

    def step(self) -> Iterator[Result]:
        source = torch.randint(256, (self.scale.copy_bytes,), dtype=torch.uint8, device=self.device)
        bandwidth = 2 * source.nbytes / self._seconds(partial(torch.empty_like(source).copy_, source))
        for sequences, target in ((1, None), (self.scale.sequences, 1.4)):
            step = DecodingStep(self.decoder, self.scale, sequences)
            seconds = self._replayed(step)
            case = f"{sequences} decoding; {bandwidth / 1e9:.0f} GB/s"
            yield Result(case, seconds, step.bytes_read / bandwidth, target)
        yield Result("its sampler, against the step", self._replayed(step.sample), seconds, target=0.03)

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=self.scale.dtype, device=self.device)

    def _replayed(self, *calls: Step) -> float:
        """The time of one of these calls in a graph, where launching them costs the host nothing."""

        def step() -> None:
            for call in calls:
                call()

        return self._seconds(self.kernels.capture(step)) / len(calls)

    def _seconds(self, step: Step) -> float:
        if self.device.type != "cuda":
            start = time.perf_counter()
            step()
            return time.perf_counter() - start
        times = []
        for _ in range(self.scale.repeats):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            step()  # the card is then already busy when the clock starts
            start.record()
            for _ in range(CALLS):
                step()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3 / CALLS)
        return statistics.median(times)


def transformers_sampler(logits: Tensor, sampling: Sampling, controls: Controls) -> Step:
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
    history = sampling.tables.history.long()

    def sample() -> None:
        scores = logits + sampling.tables.biases if controls.bias else logits
        for processor in processors:
            scores = processor(history, scores)
        torch.multinomial(scores.softmax(dim=-1), 1)

    return sample
