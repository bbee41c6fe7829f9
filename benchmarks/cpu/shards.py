"""A decode step on one process and on two, and what the messages between the two cost."""

import pickle
import statistics
from functools import partial
from typing import Any

from torch import Tensor

from benchmarks.cpu.engine import wave_of
from benchmarks.rounds import Figures, alternate, seconds
from benchmarks.workloads import Workload
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import Settings
from sameseed.workers.model.shard import Shard
from sameseed.workers.processes import run_on_shards
from sameseed.workers.startup import load_engine

STEPS = 20


def compare(model: str, rounds: int) -> dict[str, Figures]:
    def measure(count: int) -> Figures:
        settings = Settings(model=model, tensor_parallel_size=count, max_model_len=1024)
        return run_on_shards(settings, partial(_measure, settings))[0]

    return alternate({"one shard": partial(measure, 1), "two shards": partial(measure, 2)}, rounds)


def _measure(settings: Settings, shard: Shard) -> Figures:
    """Every shard schedules the same requests here, so the plans are only weighed, and not sent."""
    sent: list[Tensor] = []
    plans: list[Any] = []

    def gather(own: Tensor) -> Tensor:
        sent.append(own)
        return shard.gather(own)

    checkpoint = open_checkpoint(settings.model, weights=True)
    engine = load_engine(settings, checkpoint, shard=Shard(shard.rank, shard.count, gather))
    engine.followers.append(plans.append)
    figures = {}
    for sequences in (1, 16):
        for request in wave_of(engine, Workload(sequences, sequences, 16, STEPS + 2)):
            engine.submit(engine.prepare(request))
        engine.step()
        step = statistics.median(seconds(engine.step) for _ in range(STEPS))
        del sent[:], plans[:]
        engine.step()
        figures[f"{sequences} sequences: a step, ms"] = 1000 * step
        if shard.count > 1:
            alone = statistics.median(seconds(lambda: list(map(shard.gather, sent))) for _ in range(STEPS))
            figures[f"{sequences} sequences: its gathers alone, ms"] = 1000 * alone
            figures[f"{sequences} sequences: gathers"] = len(sent)
            figures[f"{sequences} sequences: each shard sends, kB"] = sum(own.nbytes for own in sent) / 1000
            figures[f"{sequences} sequences: plans, kB"] = len(pickle.dumps(plans)) / 1000
    return figures
