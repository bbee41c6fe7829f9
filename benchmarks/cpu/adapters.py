"""`batch` on the base model, and with its requests spread over several adapters."""

import tempfile

from msgspec.structs import replace

from benchmarks.cpu.engine import in_lockstep, variant, wave_of
from benchmarks.rounds import Figures
from benchmarks.workloads import WORKLOADS
from harness.adapters import tiny_adapter
from sameseed.core.checkpoint.adapter import Adapter, open_adapter
from sameseed.core.messages import Request
from sameseed.workers.engine import Engine

COUNT, RANK = 8, 16


def compare(loaded: Engine, model: str, rounds: int) -> dict[str, Figures]:
    adapters = [_random_adapter(model, seed) for seed in range(COUNT)]
    base, unused, adapted = (variant(loaded) for _ in range(3))
    for adapter in adapters:
        unused.add_adapter(adapter)
        adapted.add_adapter(adapter)

    def wave(engine: Engine) -> list[Request]:
        requests = wave_of(engine, WORKLOADS["batch"])
        if engine is not adapted:
            return requests
        return [replace(each, adapter=adapters[n % COUNT].digest) for n, each in enumerate(requests)]

    engines = {"no adapters": base, "loaded but unused": unused, f"{COUNT} of rank {RANK} in use": adapted}
    return in_lockstep(engines, {"batch": wave}, rounds)


def _random_adapter(model: str, seed: int) -> Adapter:
    """In float32 and on every linear layer, which is the most that one of its rank can cost."""
    with tempfile.TemporaryDirectory() as folder:
        return open_adapter(str(tiny_adapter(model, folder, seed, spread=0.01, r=RANK)), RANK)
