"""The whole engine, started as a replica starts it, beside the least time that its memory traffic takes."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from random import Random

import torch
from msgspec import structs

from benchmarks.gpu.peers import sampler_seconds
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.tables import print_table, verdict
from benchmarks.gpu.timing import bandwidth
from harness.synthetic import WATERMARK, Controls, FourBitWeights, vocabulary_of
from sameseed.core.messages import Request
from sameseed.kernels.interface import KernelCalls, Kernels
from sameseed.kernels.operands import pages_for
from sameseed.workers.check.promise import EVERY_SETTING
from sameseed.workers.check.suites import check_briefly
from sameseed.workers.engine import Engine
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.running.sizing import choose_sizes

HEADINGS = ["Engine", "Measured", "Beside", "Target"]

_seeds = count()


class GraphClock:
    """Kernels that note when each of their graphs starts and ends on the card."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.spans: list[list[torch.cuda.Event]] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self._kernels, name)

    def capture(self, calls: KernelCalls) -> KernelCalls:
        replay = self._kernels.capture(calls)

        def timed() -> None:
            self.spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            self.spans[-1][0].record()
            replay()
            self.spans[-1][1].record()

        return timed if self._kernels.device.type == "cuda" else replay

    def idle_share(self) -> float:
        """Of the time from the first graph to the last. Copies between graphs count as idle."""
        if not self.spans:
            return float("nan")
        self.spans[-1][1].synchronize()
        busy = sum(start.elapsed_time(end) for start, end in self.spans)
        return 1 - busy / self.spans[0][0].elapsed_time(self.spans[-1][1])


def measure(kernels: Kernels, scale: Scale) -> None:
    print_table(HEADINGS, _dense_rows(kernels, scale))


def measure_four_bit(kernels: Kernels, scale: Scale) -> None:
    print_table(HEADINGS, _four_bit_rows(kernels, scale))


def _four_bit_rows(kernels: Kernels, scale: Scale) -> Iterator[list[str]]:
    bytes_a_second, decoder = bandwidth(kernels, scale), scale.decoder(kernels, FourBitWeights)
    engine, clock = _started(decoder, scale)
    for sequences in scale.step_sequences:
        step, _ = _decoding(engine, clock, scale, sequences)
        yield _step_row(decoder, scale, sequences, step, bytes_a_second, target=1.5)
    yield from _first_tokens(engine, scale)


def _dense_rows(kernels: Kernels, scale: Scale) -> Iterator[list[str]]:
    bytes_a_second, (sampler, _) = bandwidth(kernels, scale), sampler_seconds(kernels, scale, Controls())
    decoder, start = scale.decoder(kernels), time.perf_counter()
    check_briefly(decoder, vocabulary_of(scale.vocabulary), WATERMARK, 2 * scale.prompt)
    engine, clock = _started(decoder, scale)
    started = time.perf_counter() - start
    yield ["Checking and capturing at the start", f"{started:.1f} s", f"{engine.sizes.pages:,} KV pages", ""]

    for sequences in scale.step_sequences:
        step, idle = _decoding(engine, clock, scale, sequences)
        yield _step_row(decoder, scale, sequences, step, bytes_a_second, target=1.25)
        yield ["The card idle in those steps", f"{idle:.1%}", "", verdict("3%", idle < 0.03)]
        if sequences == scale.sequences:
            share = f"{sampler / step:.1%} of that step"
            yield [
                "Every sampling control",
                f"{sampler * 1e6:.0f} us",
                share,
                verdict("3%", sampler < 0.03 * step),
            ]
    yield from _first_tokens(engine, scale)

    clock.spans.clear()
    replies = [Random(n).randint(scale.reply, 6 * scale.reply) for n in range(scale.requests)]
    seconds = _seconds_for(engine, [_request(scale, scale.context // 4, reply) for reply in replies])
    idle = clock.idle_share()
    case = f"{len(replies)} requests of {scale.context // 4} tokens, with replies of any length"
    yield [
        case,
        f"{sum(replies) / seconds:,.0f} reply tokens/s",
        f"{idle:.1%} idle",
        verdict("3%", idle < 0.03),
    ]


def _started(decoder: Decoder, scale: Scale) -> tuple[Engine, GraphClock]:
    clock, sizes = GraphClock(decoder.kernels), choose_sizes(scale.settings, decoder, 2 * scale.prompt)
    engine = Engine(replace(decoder, kernels=clock), vocabulary_of(scale.vocabulary), sizes, WATERMARK)
    engine.runner.warm_up()
    return engine, clock


def _step_row(
    decoder: Decoder, scale: Scale, sequences: int, step: float, bytes_a_second: float, target: float
) -> list[str]:
    # A step reads each weight but the embedding table, and each key and value.
    weights = sum(matrix.nbytes for matrix in (*decoder.layer_matrices, decoder.head.matrix))
    floor = (weights + sequences * pages_for(scale.context) * decoder.cache_bytes[0]) / bytes_a_second
    return [
        f"A step of {sequences} x {scale.context} tokens",
        f"{step * 1e3:.2f} ms, {sequences / step:,.0f} tokens/s",
        f"{step / floor:.2f} times the floor of {floor * 1e3:.2f} ms",
        verdict(str(target), step <= target * floor) if sequences == scale.sequences else "",
    ]


def _first_tokens(engine: Engine, scale: Scale) -> Iterator[list[str]]:
    for prompt in (scale.context // 8, scale.context, scale.prompt):
        first_token = min(_seconds_for(engine, [_request(scale, prompt, 1)]) for _ in range(3))
        yield [f"First token of a {prompt}-token prompt", f"{first_token * 1e3:.1f} ms", "", ""]


def _decoding(engine: Engine, clock: GraphClock, scale: Scale, sequences: int) -> tuple[float, float]:
    """The time of a step, and the card's idle share, while the contexts grow through `scale.context`."""
    steps = scale.reply
    prefill_steps = sequences * scale.context // (engine.sizes.step_tokens - sequences) + 2
    prompt = max(1, scale.context - (prefill_steps + steps) // 2)
    requests = [_request(scale, prompt, prefill_steps + steps + 2) for _ in range(sequences)]
    for request in requests:
        engine.submit(engine.prepare(request))
    while len(engine.step()) < sequences:
        pass
    clock.spans.clear()
    start = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(steps))
    step, idle = (time.perf_counter() - start) / steps, clock.idle_share()
    if tokens != steps * sequences:
        raise SystemExit(f"{sequences} sequences got only {tokens} tokens in {steps} steps.")
    for request in requests:
        engine.cancel(request.id)
    return step, idle


def _seconds_for(engine: Engine, requests: list[Request]) -> float:
    start = time.perf_counter()
    engine.complete(requests)
    return time.perf_counter() - start


def _request(scale: Scale, prompt: int, reply: int) -> Request:
    seed, sampling = next(_seeds), structs.replace(EVERY_SETTING, watermarking=True)
    tokens = tuple(Random(seed).choices(range(scale.vocabulary), k=prompt))
    return Request(id=str(seed), prompt=tokens, seed=seed, max_tokens=reply, sampling=sampling)
