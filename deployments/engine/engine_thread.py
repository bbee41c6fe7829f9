"""The thread that steps an engine. The event loop reaches it only through a queue."""

import asyncio
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from sameseed.core.messages import Output
from sameseed.deployments.engine.mailbox import Mailbox

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine

# The bounds on the time between a stream's messages.
SHORTEST_GAP_SECONDS = 0.05  # text that comes twenty times a second already looks continuous
LONGEST_GAP_SECONDS = 1.0
STATS_SECONDS = 0.5


class EngineThread:
    def __init__(self, engine: "Engine", message_rate: int, on_crash: Callable[[], None]) -> None:
        self.stats = engine.stats()
        self._engine = engine
        self._message_rate = message_rate
        self._on_crash = on_crash
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mailboxes: dict[str, Mailbox] = {}  # by sequence id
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

    def _run(self) -> None:
        try:
            while True:
                self._turn()
        except BaseException:
            self._on_crash()

    def _turn(self) -> None:
        if self._engine.idle or time.monotonic() > self._stats_taken_at + STATS_SECONDS:
            self.stats, self._stats_taken_at = self._engine.stats(), time.monotonic()
        if self._engine.idle:
            self._busy_since = None
            self._commands.get()()
        self._busy_since = time.monotonic()
        for _ in range(self._commands.qsize()):
            self._commands.get()()
        if not self._engine.idle:
            self._deliver(self._engine.step())

    def _submit(self, mailbox: Mailbox, sequences: list[Any]) -> None:
        self._mailboxes |= dict.fromkeys(mailbox.unfinished, mailbox)
        for sequence in sequences:
            self._engine.submit(sequence)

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
