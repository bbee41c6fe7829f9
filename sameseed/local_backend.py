"""A `Backend` over one engine in this process: no Ray, no queue limit, no timeout and no failover."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import groupby
from queue import SimpleQueue
from typing import TYPE_CHECKING

from sameseed.core.messages import Output, PackedBias, Request
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend import bias
from sameseed.frontend.service.backend import History

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine
    from sameseed.workers.scheduling.sequence import Sequence


class LocalBackend:
    """Concurrent calls share the engine's batches. Their request ids must differ."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        # An executor's idle thread holds no reference to the engine, so dropping the backend frees both.
        self._engine_thread = ThreadPoolExecutor(1, "sameseed-engine")
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()  # run between steps
        self._generations: dict[str, LocalGeneration] = {}  # by request id
        self._admission = asyncio.Lock()  # held while `when_idle` keeps new requests out
        self._normalize = lru_cache(maxsize=4)(bias.normalize)  # callers tend to reuse a long list

    async def normalize_bias(self, raw: bytes, vocabulary: Vocabulary) -> PackedBias | None:
        return await asyncio.to_thread(self._normalize, raw, vocabulary.size)

    async def generate(
        self,
        requests: list[Request],
        *,
        request_id: str,
        stream: bool,
        interval: int | None,
        chat_opening: bytes | None = None,
    ) -> "LocalGeneration":
        engine, ids = self._engine, [request.id for request in requests]
        sequences = await asyncio.to_thread(engine.prepare_all, requests)
        tokens = (interval or 1) if stream else math.inf
        async with self._admission:
            generation = LocalGeneration(engine.fingerprint, sequences, tokens, partial(self._cancel, ids))
            self._generations |= dict.fromkeys(ids, generation)
            self._commands.put(partial(self._submit, sequences))
            self._engine_thread.submit(self._step_until_idle)
        return generation

    async def when_idle(self, change: Callable[[], None]) -> None:
        """Let the admitted requests finish, then run `change` on the engine's thread. New ones wait."""
        async with self._admission:
            self._engine_thread.submit(self._step_until_idle)  # a failed step may have left cancellations
            await asyncio.wrap_future(self._engine_thread.submit(change))

    def close(self) -> None:
        """Wait for the engine's thread, and free the engine's memory. Close every generation first."""
        self._engine_thread.shutdown()
        self._engine.close()

    async def ready(self) -> bool:
        return True

    def _submit(self, sequences: list["Sequence"]) -> None:
        for sequence in sequences:
            self._engine.submit(sequence)

    def _cancel(self, ids: list[str]) -> None:
        """The thread needs no waking: it is still stepping if any of these requests is unfinished."""
        for request_id in ids:
            del self._generations[request_id]
            self._commands.put(partial(self._engine.cancel, request_id))

    def _step_until_idle(self) -> None:
        try:
            while self._run_commands():
                for generation, outputs in groupby(self._engine.step(), self._generation_of):
                    if generation:  # else it was closed during this step
                        generation.add(outputs)
        except BaseException as error:  # a panic in llguidance is not an Exception
            for generation in set(self._generations.values()):
                generation.send(error)

    def _run_commands(self) -> bool:
        """Returns whether the engine has work."""
        while not self._commands.empty():
            self._commands.get()()
        return not self._engine.idle

    def _generation_of(self, output: Output) -> "LocalGeneration | None":
        return self._generations.get(output.id)


class LocalGeneration:
    """Carries one call's outputs from the engine's thread to the caller's event loop."""

    def __init__(
        self, fingerprint: str, sequences: list["Sequence"], interval: float, cancel: Callable[[], None]
    ) -> None:
        self.fingerprint = fingerprint
        self.history = History(time.monotonic())
        self._sequences, self._unfinished = sequences, len(sequences)
        self._interval, self._cancel = interval, cancel
        self._loop = asyncio.get_running_loop()
        self._held: dict[str, Output] = {}
        self._batches: asyncio.Queue[list[Output] | BaseException] = asyncio.Queue()

    def add(self, outputs: Iterable[Output]) -> None:
        """Hold each request's outputs until they come to `interval` tokens or its reply ends."""
        if self.history.first_output_at is None:
            self.history.started_at = self._sequences[0].started_at
            self.history.first_output_at = time.monotonic()
        due = []
        for output in outputs:
            if (held := self._held.setdefault(output.id, output)) is not output:
                held.extend(output)
            if held.last or len(held.tokens) >= self._interval:
                due.append(self._held.pop(output.id))
        if due:
            self.send(due)

    def send(self, batch: list[Output] | BaseException) -> None:
        self._loop.call_soon_threadsafe(self._batches.put_nowait, batch)

    async def __aiter__(self) -> AsyncIterator[list[Output]]:
        while self._unfinished:
            if isinstance(batch := await self._batches.get(), BaseException):
                raise batch
            self._unfinished -= sum(output.last for output in batch)
            yield batch

    async def aclose(self) -> None:
        self._cancel()
