"""Keeps enough lines in flight to fill every replica, and no more. It knows nothing of Ray."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from sameseed.frontend.batch.lines import Line
from sameseed.frontend.batch.results import Result, failure, make_result
from sameseed.frontend.service.service import BufferedResponse

BODY_BYTES_IN_FLIGHT = 256 << 20


class Feeder:
    def __init__(
        self, answer: Callable[[str, bytes], Awaitable[BufferedResponse]], deliver: Callable[[Result], None]
    ) -> None:
        self._answer, self._deliver = answer, deliver
        self._room = 1
        self._lines = self._bytes = 0
        self._changed = asyncio.Event()

    def resize(self, room: int) -> None:
        self._room = room
        self._changed.set()

    async def feed(self, lines: Iterator[Line]) -> None:
        async with asyncio.TaskGroup() as in_flight:
            while batch := await asyncio.to_thread(self._read, lines):
                for line in batch:
                    self._lines += 1
                    self._bytes += len(line.body)
                    in_flight.create_task(self._run(line))
                while self._lines >= self._room or self._bytes >= BODY_BYTES_IN_FLIGHT:
                    self._changed.clear()
                    await self._changed.wait()

    def _read(self, lines: Iterator[Line]) -> list[Line]:
        """At least one line, and as many as there is room for."""
        batch, size = [], 0
        for line in lines:
            batch.append(line)
            size += len(line.body)
            if self._lines + len(batch) >= self._room or self._bytes + size >= BODY_BYTES_IN_FLIGHT:
                break
        return batch

    async def _run(self, line: Line) -> None:
        self._deliver(await self._result(line))
        self._lines -= 1
        self._bytes -= len(line.body)
        self._changed.set()

    async def _result(self, line: Line) -> Result:
        if line.refusal:
            return failure(line, line.refusal)
        return make_result(line, *await self._answer(line.url, line.body))
