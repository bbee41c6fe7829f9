"""One call's outputs on their way from the engine's thread to the event loop.

Each streamed message costs Ray milliseconds of CPU, which a small machine takes from the engine. So outputs
are merged here, and the event loop is woken only when a message should be sent.
"""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sameseed.core.messages import Output
from sameseed.deployments.calls import Submission
from sameseed.deployments.metrics import EngineMetrics

EAGER_TOKENS = 4  # a reply's first tokens are sent one by one, since its first character may need 4


@dataclass
class SequenceProgress:
    id: str  # the caller's id for the request
    tokens: int = 0
    first_token_seconds: float | None = None


class Mailbox:
    def __init__(self, serial: int, submission: Submission, metrics: EngineMetrics) -> None:
        # Keyed by ids that we make for the engine. A caller's id may equal another's or an earlier attempt's.
        self.unfinished = {
            f"{serial}.{index}": SequenceProgress(request.id)
            for index, request in enumerate(submission.requests)
        }
        self.is_paced = False  # a begun stream with no `interval`: the engine's thread flushes it on a timer
        self.first_output_at: float | None = None
        self.due = asyncio.Event()
        self._stream = submission.stream
        self._interval = submission.interval
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._lock = threading.Lock()
        self._gathering: dict[str, Output] = {}
        self._sealed: list[list[Output]] = []

    def add(self, output: Output) -> bool:
        """Merge an output into the open batch, on the engine's thread. Returns whether to send it now."""
        progress = self.unfinished[output.id]
        eager = progress.tokens < EAGER_TOKENS
        self._measure(progress, output)
        with self._lock:
            gathered = self._gathering.setdefault(output.id, output)
            if output.last:
                del self.unfinished[output.id]
            if gathered is output:
                output.id = progress.id
            else:
                gathered.extend(output)
        if not self._stream:
            return not self.unfinished
        if self._interval is None:
            self.is_paced = True
            return output.last or eager
        return output.last or len(gathered.tokens) >= self._interval or progress.tokens == len(output.tokens)

    def seal(self) -> bool:
        """Close the open batch, so that it stays one chunk even if the loop is late. False if it is empty."""
        with self._lock:
            return self._seal()

    async def take(self, timeout: float) -> tuple[list[list[Output]], bool]:  # noqa: ASYNC109
        """The batches so far, once they are due or `timeout` has passed, and whether more will come."""
        if self.unfinished:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.due.wait()
        self.due.clear()
        with self._lock:
            if not (self._interval and self.unfinished):  # a heartbeat must not cut an interval short
                self._seal()
            batches, self._sealed = self._sealed, []
            return batches, bool(self.unfinished)

    def _seal(self) -> bool:
        if not self._gathering:
            return False
        self._sealed.append(list(self._gathering.values()))
        self._gathering = {}
        return True

    def _measure(self, progress: SequenceProgress, output: Output) -> None:
        progress.tokens += len(output.tokens)
        if progress.first_token_seconds is None:
            self.first_output_at = self.first_output_at or time.monotonic()
            progress.first_token_seconds = time.monotonic() - self._arrived
            self._metrics.first_token(progress.first_token_seconds)
        if output.finish is not None:
            seconds = time.monotonic() - self._arrived
            self._metrics.finished(
                output.finish.reason, progress.tokens, progress.first_token_seconds, seconds
            )
