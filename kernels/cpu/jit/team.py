"""Runs a whole step's kernels in one compiled call, on all cores and without the GIL.

Threads claim tasks as they go and wait only for unfinished tasks, never for each other. So a thread
whose core was taken by another process is simply absent, where a barrier would hold up the rest.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sameseed.kernels.cpu.jit.launch import Compiled, Floats, Layout, compile_cached, compiled
from sameseed.kernels.cpu.jit.vectors import inline, instruction

_GRAIN_FLOATS = 4096  # less row-wise work than this is not worth another thread
_SPINS, _YIELDS = 4000, 40
_CLAIMED, _DONE, _JOB_WORDS = 16, 32, 48  # in the job's own memory, each in a cache line of its own
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


class Launch(NamedTuple):
    kernel: Compiled
    arguments: Any  # keeps the tensors alive while compiled code points to them
    tasks: int
    grain: int  # the fewest tasks worth handing to another thread
    scratch: int  # in floats


def launch(
    kernel: Callable[..., None],
    arguments: Any,
    tasks: int,
    *,
    grain: int = 1,
    scratch: int = 0,
    weights: torch.dtype = torch.float32,
) -> Launch:
    return Launch(compiled(kernel, weights), arguments, tasks, grain, scratch)


def launch_rows(kernel: Callable[..., None], arguments: Any, rows: torch.Tensor, **options: Any) -> Launch:
    """A task for each row."""
    return launch(kernel, arguments, rows.shape[0], grain=-(-_GRAIN_FLOATS // rows.shape[1]), **options)


class Program:
    """Launches, in the form that compiled code reads."""

    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches
        self.scratch = max((launch.scratch for launch in launches), default=0)
        self.shared = any(launch.tasks > launch.grain for launch in launches)
        known: dict[tuple[object, int], bytes] = {}
        structs = [launch.kernel.layout.encode(launch.arguments, known) for launch in launches]
        self._structs = np.frombuffer(b"".join(structs), np.int64)
        address, rows = self._structs.ctypes.data, []
        for launch, encoded in zip(launches, structs, strict=True):
            rows.append((launch.kernel.code.address, address, launch.tasks, launch.grain))
            address += len(encoded)
        self._table = np.array(rows, np.int64)
        self.address = self._table.ctypes.data


class Team:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "kernels")
        self._scratch = [torch.empty(0)] * threads

    def run(self, program: Program) -> None:
        if program.scratch > len(self._scratch[0]):
            floats = program.scratch + -program.scratch % 32  # no two threads share a cache line
            self._scratch = list(torch.empty(self.threads, floats, dtype=torch.float32, device="cpu"))
        # A thread that wakes late may read the counters after this run has ended, so each run has its own.
        job = (ctypes.c_int64 * _JOB_WORDS)()
        job[:4] = [program.address, len(program.launches), self.threads, ctypes.addressof(job)]
        if program.shared:
            for scratch in self._scratch[1:]:
                self._helpers.submit(_join, job, program, scratch)
        _join(job, program, self._scratch[0])


def _join(job: Any, _kept_alive: Program, scratch: torch.Tensor) -> None:
    _entry()(job, scratch.data_ptr())


class _Job:
    table: Annotated[Any, types.CPointer(types.int64)]
    launches: int
    threads: int
    counters: Annotated[Any, types.CPointer(types.int64)]


@cache
def _entry() -> Any:
    code = compile_cached(_work, Layout(_Job).type, types.CPointer(types.float32))
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(code.address)
    entry.code = code  # type: ignore[attr-defined]  # the machine code lives as long as this object
    return entry


def _work(job: _Job, scratch: Floats) -> None:
    claimed, done = job.counters + _CLAIMED, job.counters + _DONE  # both count the tasks of all launches
    start = 0
    for index in range(job.launches):
        entry = job.table + 4 * index
        end, grain = start + entry[2], entry[3]
        first = _read(claimed)
        while first < end:
            # Claim many tasks while much is left, which helps prefetching, and few at the end, for balance.
            last = min(end, first + max(grain, (end - first) // job.threads * 3 // 4))
            if _exchange(claimed, first, last):
                _invoke(entry[0], entry[1], first - start, last - start, scratch)
                _add(done, last - first)
            first = _read(claimed)
        _wait_for(done, end)
        start = end


@inline
def _wait_for(counter: Any, value: int) -> None:
    tries = 0
    while _read(counter) < value:
        tries += 1
        if tries > _SPINS + _YIELDS:
            _usleep(1)  # the task's thread was preempted: sleeping frees this core for it
        elif tries > _SPINS:
            _sched_yield()


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return instruction(types.int64, (counter,), lambda _, builder, at: builder.load_atomic(at, "acquire", 8))


@intrinsic
def _add(_: Any, counter: Any, amount: Any) -> Any:
    return instruction(
        types.int64, (counter, amount), lambda _, builder, at, n: builder.atomic_rmw("add", at, n, "release")
    )


@intrinsic
def _exchange(_: Any, counter: Any, old: Any, new: Any) -> Any:
    def emit(_: Any, builder: Any, at: Any, old: Any, new: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(at, old, new, "monotonic"), 1)

    return instruction(types.boolean, (counter, old, new), emit)


@intrinsic
def _invoke(_: Any, address: Any, arguments: Any, first: Any, last: Any, scratch: Any) -> Any:
    def emit(_: Any, builder: Any, address: Any, *values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return instruction(types.void, (address, arguments, first, last, scratch), emit)
