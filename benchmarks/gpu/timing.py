"""Times work on the device. The interpreter has no events, and gets one run by the host's clock."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from benchmarks.gpu.scale import Scale
from sameseed.kernels.interface import KernelCalls, Kernels

ROUNDS = 5
ROUND_SECONDS = 0.004


def seconds(kernels: Kernels, *contenders: Callable[[], object]) -> list[float]:
    """Each one's median time. They take turns, so that a drifting clock speed treats them alike."""
    if kernels.device.type != "cuda":
        return [_host_seconds(run) for run in contenders]
    repeats = [max(1, round(ROUND_SECONDS / _card_seconds(run, 1))) for run in contenders]
    rounds = [list(map(_card_seconds, contenders, repeats)) for _ in range(ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def replayed_seconds(kernels: Kernels, *contenders: Sequence[Callable[[], object]]) -> list[float]:
    """The time of one of each contender's calls in a graph, where a launch costs the host nothing."""
    graphs = [kernels.capture(_in_turn(calls)) for calls in contenders]
    return [time / len(calls) for time, calls in zip(seconds(kernels, *graphs), contenders, strict=True)]


def bandwidth(kernels: Kernels, scale: Scale) -> float:
    """Bytes read and written in a second, by a large copy."""
    source = torch.randint(256, (scale.copy_bytes,), dtype=torch.uint8, device=kernels.device)
    return 2 * source.nbytes / seconds(kernels, partial(torch.empty_like(source).copy_, source))[0]


def _in_turn(calls: Sequence[Callable[[], object]]) -> KernelCalls:
    def run() -> None:
        for call in calls:
            call()

    return run


def _host_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _card_seconds(run: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # the card is then already busy when the clock starts
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats
