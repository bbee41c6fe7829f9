"""The thread that steps an engine. The event loop reaches it only through a queue."""

import asyncio
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from enum import Enum, auto
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from sameseed.core.messages import Failure, Output
from sameseed.deployments.engine.mailbox import Mailbox

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine

# The bounds on the time between a stream's messages.
SHORTEST_GAP_SECONDS = 0.05  # text that comes twenty times a second already looks continuous
LONGEST_GAP_SECONDS = 1.0
STATS_SECONDS = 0.5
ABORTED = Failure(
    "The reply was aborted, by a pause or for new weights.", status=HTTPStatus.SERVICE_UNAVAILABLE.value
)


class Mode(Enum):
    RUN = auto()
    FREEZE = auto()  # sequences stay, and no step runs
    ABORT = auto()  # every sequence fails at once


class EngineThread:
    def __init__(self, engine: "Engine", message_rate: int, on_crash: Callable[[], None]) -> None:
        self.stats = engine.stats()
        self._engine = engine
        self._message_rate = message_rate
        self._on_crash = on_crash
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mailboxes: dict[str, Mailbox] = {}  # by sequence id
        self._mode = Mode.RUN
        self._busy_since: float | None = None
        self._streams_sent_at = self._stats_taken_at = 0.0
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def seconds_in_this_step(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def submit(self, mailbox: Mailbox, sequences: list[Any]) -> None:
        self._commands.put(functools.partial(self._submit, mailbox, sequences))

    def cancel(self, mailbox: Mailbox) -> None:
        self._commands.put(functools.partial(self._cancel, mailbox))

    def set_mode(self, mode: Mode) -> None:
        self._commands.put(functools.partial(self._set_mode, mode))

    async def call(self, function: Callable[[], object]) -> None:
        """Run `function` between two steps. If it raises, the engine has crashed."""
        done: Future[object] = Future()
        done.set_running_or_notify_cancel()  # a caller that leaves cannot cancel it
        self._commands.put(lambda: done.set_result(function()))
        await asyncio.wrap_future(done)

    async def call_when_idle(self, function: Callable[[], None]) -> None:
        """For a slow `function`, which is not timed as a step. No call may be open meanwhile."""

        def run() -> None:
            while not self._engine.idle:  # a step of cancelled sequences may still be on the device
                self._deliver(self._engine.step())
            self._busy_since = None
            function()
            self._busy_since = time.monotonic()

        await self.call(run)

    @property
    def _rests(self) -> bool:
        return self._engine.idle or self._mode is Mode.FREEZE

    def _run(self) -> None:
        try:
            while True:
                self._turn()
        except BaseException:
            self._on_crash()

    def _turn(self) -> None:
        if self._rests or time.monotonic() > self._stats_taken_at + STATS_SECONDS:
            self.stats, self._stats_taken_at = self._engine.stats(), time.monotonic()
        if self._rests:
            self._busy_since = None
            self._commands.get()()
        self._busy_since = time.monotonic()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        if not self._rests:
            self._deliver(self._engine.step())

    def _submit(self, mailbox: Mailbox, sequences: list[Any]) -> None:
        self._mailboxes |= dict.fromkeys(mailbox.unfinished, mailbox)
        for sequence in sequences:
            self._engine.submit(sequence)
        if self._mode is Mode.ABORT:
            self._abort_all()

    def _set_mode(self, mode: Mode) -> None:
        self._mode = mode
        if mode is Mode.ABORT:
            self._abort_all()
        elif mode is Mode.FREEZE:  # the tokens so far go out now, and not in the middle of the pause
            self._loop.call_soon_threadsafe(_wake, set(self._mailboxes.values()))

    def _abort_all(self) -> None:
        for name in self._mailboxes:
            self._engine.cancel(name)
        self._deliver([Output(id=name, failure=ABORTED) for name in self._mailboxes])

    def _cancel(self, mailbox: Mailbox) -> None:
        for name in mailbox.unfinished:
            if self._mailboxes.pop(name, None):
                self._engine.cancel(name)

    def _deliver(self, outputs: list[Output]) -> None:
        due = self._streams_due()
        for output in outputs:
            mailbox = self._mailboxes.pop(output.id) if output.last else self._mailboxes[output.id]
            if mailbox.add(output):
                due.add(mailbox)
        for mailbox in list(due):
            if not mailbox.seal() and mailbox.unfinished:
                due.remove(mailbox)
        if due:
            self._loop.call_soon_threadsafe(_wake, due)

    def _streams_due(self) -> set[Mailbox]:
        """The streams to flush now: all or none. More streams wait longer, to keep to `message_rate`."""
        waited = time.monotonic() - self._streams_sent_at
        if waited < SHORTEST_GAP_SECONDS:
            return set()
        streams = {mailbox for mailbox in self._mailboxes.values() if mailbox.is_paced}
        if waited < min(len(streams) / self._message_rate, LONGEST_GAP_SECONDS):
            return set()
        self._streams_sent_at = time.monotonic()
        return streams


def _wake(mailboxes: Iterable[Mailbox]) -> None:
    for mailbox in mailboxes:
        mailbox.due.set()
