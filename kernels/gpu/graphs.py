"""CUDA graphs of whole steps.

The kernels take scratch tensors from torch's allocator, and drop them within the call. So a graph owns
the ones that it uses, nothing in them outlives a replay, and all graphs can share one pool of memory.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakSet

import torch

from sameseed.kernels.interface import KernelCalls


@dataclass(frozen=True, eq=False)
class Replay:
    graph: torch.cuda.CUDAGraph
    calls: KernelCalls  # keeps alive the tensors whose addresses the graph holds

    def __call__(self) -> None:
        self.graph.replay()


class Graphs:
    def __init__(self) -> None:
        self._alive: WeakSet[Replay] = WeakSet()

    def capture(self, calls: KernelCalls) -> Replay:
        calls()  # a kernel cannot be compiled or loaded during a capture
        sibling = next(iter(self._alive), None)  # a pool dies with its last graph, so no handle is kept
        replay = Replay(torch.cuda.CUDAGraph(), calls)
        pool = sibling.graph.pool() if sibling else None
        with (
            _collector_paused(),
            torch.cuda.graph(replay.graph, pool=pool, capture_error_mode="thread_local"),
        ):
            calls()
        self._alive.add(replay)
        return replay


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing an old graph in mid-capture would abort the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
