"""One call's outputs on their way from the engine's thread to the event loop.

Each message to a client costs Ray milliseconds of CPU, which on a small machine come out of the engine's.
So outputs gather here, and the loop is woken only when they are due.
"""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sameseed.core.messages import Output
from sameseed.deployments.calls import Submission
from sameseed.deployments.metrics import EngineMetrics

EAGER_TOKENS = 4  # sent singly, since a reply's first character may take that many


@dataclass
class Progress:
    """Of one sequence. `id` is the caller's name for it."""

    id: str
    tokens: int = 0
    first_token_seconds: float | None = None


class Mailbox:
    def __init__(self, serial: int, submission: Submission, metrics: EngineMetrics) -> None:
        # The engine gets ids of our own: callers' ids may clash, with each other's or an earlier attempt's.
        self.unfinished = {
            f"{serial}.{index}": Progress(request.id) for index, request in enumerate(submission.requests)
        }
        self.is_flowing = False  # a stream that has begun, and leaves its pace to us
        self.due = asyncio.Event()
        self._stream = submission.stream
        self._interval = submission.interval
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._lock = threading.Lock()
        self._gathering: dict[str, Output] = {}
        self._sealed: list[list[Output]] = []

    def add(self, output: Output) -> bool:
        """On the engine's thread. Returns whether the caller should now hear of what has gathered."""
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
            self.is_flowing = True
            return output.last or eager
        return output.last or len(gathered.tokens) >= self._interval or progress.tokens == len(output.tokens)

    def seal(self) -> bool:
        """End a batch, so that later outputs stay apart even if the loop is late. False if it is empty."""
        with self._lock:
            return self._seal()

    async def take(self, timeout: float) -> tuple[list[list[Output]], bool]:  # noqa: ASYNC109
        """Wait until outputs are due, or else take what there is. Also says whether more will come."""
        if self.unfinished:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.due.wait()
        self.due.clear()
        with self._lock:
            if not (self._interval and self.unfinished):
                self._seal()
            batches, self._sealed = self._sealed, []
            return batches, bool(self.unfinished)

    def _seal(self) -> bool:
        if not self._gathering:
            return False
        self._sealed.append(list(self._gathering.values()))
        self._gathering = {}
        return True

    def _measure(self, progress: Progress, output: Output) -> None:
        progress.tokens += len(output.tokens)
        if progress.first_token_seconds is None:
            progress.first_token_seconds = time.monotonic() - self._arrived
            self._metrics.first_token(progress.first_token_seconds)
        if output.finish is not None:
            seconds = time.monotonic() - self._arrived
            self._metrics.finished(
                output.finish.reason, progress.tokens, progress.first_token_seconds, seconds
            )
