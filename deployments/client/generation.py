"""Failover: the replies to one HTTP request continue on another replica when theirs is lost.

The next token depends only on the request and the tokens so far. So we record the tokens as they arrive, and
after a loss send each unfinished request again with them in `Request.reply`.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.core.messages import Failure, Output, Request
from sameseed.core.settings import Settings
from sameseed.deployments.calls import HELD, OutputBatches, Refusal, Submission
from sameseed.deployments.client.affinity import Affinity
from sameseed.deployments.client.attempts import Attempt, Fleet, ReplicaLost
from sameseed.deployments.client.drain import Drain
from sameseed.deployments.metrics import CallerMetrics
from sameseed.frontend.service.backend import History

logger = logging.getLogger(__name__)

# When this many replicas in a row fail on a request before any output, we assume that it crashes them.
MAX_FAILED_ATTEMPTS = 3
RETRY_SECONDS = 0.1


class PartialReply:
    """What one request has produced so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.begun = False

    def add(self, output: Output) -> None:
        if self.begun:
            output.cached_tokens = 0  # only the first replica's count goes into the usage
        self.begun = True
        self.tokens += output.tokens

    def remainder(self) -> Request:
        """The request for the rest of the reply. Prompt logprobs came with the first output."""
        if not self.begun:
            return self.request
        return replace(self.request, reply=(*self.request.reply, *self.tokens), prompt_logprobs=None)


class ResumingGeneration:
    """The frontend's `Generation`, made of as many `Attempt`s as it takes."""

    def __init__(
        self,
        fleet: Fleet,
        settings: Settings,
        metrics: CallerMetrics,
        drain: Drain,
        submission: Submission,
        request_id: str,
        affinity: Affinity | None,
    ) -> None:
        self.history = History(time.monotonic())
        self._fleet = fleet
        self._settings = settings
        self._metrics = metrics
        self._drain = drain
        self._submission = submission
        self._request_id = request_id
        self._affinity = affinity
        self._unfinished = {request.id: PartialReply(request) for request in submission.requests}
        self._deadline = time.monotonic() + (settings.request_timeout or math.inf)
        self._failed_attempts = 0
        self._attempt: Attempt
        self._wait: asyncio.Timeout  # for a replica
        self._latest = OutputBatches("", [])

    @property
    def fingerprint(self) -> str:
        return self._latest.fingerprint

    async def start(self) -> None:
        """Send the unfinished requests, and return once a replica has admitted them."""
        submission = replace(
            self._submission, requests=[each.remainder() for each in self._unfinished.values()]
        )
        async with self._drain.until_the_deadline(), self._waiting_for_a_replica():
            self._latest = await self._place(submission)
        if self._affinity:
            self._affinity.admitted_on(str(self._attempt.replica))
        # To resume, a replica needs only this fingerprint. It may have other settings, or a full queue.
        self._submission = replace(
            self._submission, edition=None, fingerprint=self.fingerprint, skip_queue_limit=True
        )

    async def __aiter__(self) -> AsyncIterator[list[Output]]:
        while True:
            batches = list(self._record(self._latest))
            if not self._unfinished:
                await self._attempt.finish()
            for batch in batches:
                yield batch
            if not self._unfinished:
                return
            await self._receive()

    async def aclose(self) -> None:
        self._attempt.close()

    async def _receive(self) -> None:
        if time.monotonic() > self._deadline:  # checked at each message, heartbeats included
            raise self._out_of_time()
        try:
            async with self._drain.until_the_deadline():
                message = await self._attempt.next_message()
            assert isinstance(message, OutputBatches)
            self._latest = message
        except ReplicaLost as loss:
            self._count_loss(loss)
            await self.start()
            self.history.resumptions += 1
            self._metrics.resumes.inc()
            logger.info("request %s is resumed on replica %s", self._request_id, self._attempt.replica)

    async def _place(self, submission: Submission) -> OutputBatches:
        """Offer the submission to one replica after another, until one admits it or all have refused."""
        refused: dict[str, Refusal] = {}
        while True:
            try:
                answer = await self._offer(submission, frozenset(refused))
            except ReplicaLost as loss:
                self._count_loss(loss)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if isinstance(answer, OutputBatches):
                return answer
            self._attempt.close()
            if isinstance(answer.reason, Failure) or answer.reason == "paused":
                raise _explain(answer)
            refused[str(self._attempt.replica)] = answer
            if not self._attempt.alternatives:
                # In an update, a usable replica that is full matters more than those of another version.
                raise overloaded() if Refusal("full") in refused.values() else _explain(answer)

    async def _offer(self, submission: Submission, avoid: frozenset[str]) -> OutputBatches | Refusal:
        self._attempt = Attempt(self._fleet, submission, avoid, self._affinity)
        try:
            answer = await self._attempt.first_message()
            while not isinstance(answer, OutputBatches | Refusal):
                if answer == HELD:  # it has a replica, however long the pause is
                    self._restart_the_wait()
                answer = await self._attempt.next_message()
        except BaseException:
            self._attempt.close()
            raise
        return answer

    def _count_loss(self, loss: ReplicaLost) -> None:
        self._attempt.close()
        if not self._attempt.accepted:
            return
        self._failed_attempts += 1
        if self._failed_attempts >= MAX_FAILED_ATTEMPTS:
            logger.error("request %s is given up: %s", self._request_id, loss)
            message = f"{MAX_FAILED_ATTEMPTS} replicas in a row failed on this request, so it was given up."
            raise RequestError(message, status=HTTPStatus.INTERNAL_SERVER_ERROR, code="replica_failed")
        logger.warning("request %s will be sent again: %s", self._request_id, loss)

    def _record(self, message: OutputBatches) -> Iterator[list[Output]]:
        if message.ages and self.history.first_output_at is None:
            now, (start, first_output) = time.monotonic(), message.ages
            self.history.started_at = None if start is None else now - start
            self.history.first_output_at = now - first_output
        for batch in message.batches:
            for output in batch:
                self._unfinished[output.id].add(output)
                if output.last:
                    del self._unfinished[output.id]
            self._failed_attempts = -1  # this attempt made progress, so its own loss will not count
            yield batch

    @asynccontextmanager
    async def _waiting_for_a_replica(self) -> AsyncIterator[None]:
        replica_timeout = self._settings.replica_timeout
        try:
            async with asyncio.timeout(None) as self._wait:
                self._restart_the_wait()
                yield
        except TimeoutError:
            if self._waits_to_the_deadline:
                raise self._out_of_time() from None
            message = f"No engine replica took the request within replica_timeout, {replica_timeout:g} s."
            raise RequestError(message, status=HTTPStatus.SERVICE_UNAVAILABLE, code="no_replica") from None

    def _restart_the_wait(self) -> None:
        time_left, replica_timeout = self._deadline - time.monotonic(), self._settings.replica_timeout
        self._waits_to_the_deadline = time_left < replica_timeout
        if not self._wait.expired():
            self._wait.reschedule(asyncio.get_running_loop().time() + min(replica_timeout, time_left))

    def _out_of_time(self) -> RequestError:
        message = f"The request took longer than request_timeout, {self._settings.request_timeout:g} s."
        return RequestError(message, status=HTTPStatus.GATEWAY_TIMEOUT, code="timeout")


def overloaded() -> RequestError:
    message = "The server is overloaded: its queue (max_queue) is full. Try again shortly."
    return RequestError(message, status=HTTPStatus.TOO_MANY_REQUESTS, code="overloaded")


def _explain(refusal: Refusal) -> RequestError:
    match refusal.reason:
        case Failure(message, param, status):
            return RequestError(message, param, status)
        case "other edition":
            message = "The service is changing over to another model or other settings. Try again shortly."
            return RequestError(message, status=HTTPStatus.SERVICE_UNAVAILABLE, code="updating")
        case "paused":
            message = "The server is paused, and takes no requests until a POST to /resume."
            return RequestError(message, status=HTTPStatus.SERVICE_UNAVAILABLE, code="paused")
    message = (
        "The replica was lost, and those left have another system_fingerprint, so cannot continue the reply."
    )
    return RequestError(message, status=HTTPStatus.SERVICE_UNAVAILABLE, code="fingerprint_changed")
