"""The frontend's `Backend` on a Serve cluster, for an ingress or a batch job's driver."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any

from ray.serve.handle import DeploymentHandle

from sameseed.core.errors import RequestError
from sameseed.core.messages import PackedBias, Request
from sameseed.core.settings import Settings
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.deployments.bias_cache.bias_client import BiasClient
from sameseed.deployments.calls import (
    HEARTBEATS_PER_STALL_TIMEOUT,
    Refusal,
    Submission,
    planning_digest,
    slots_of,
)
from sameseed.deployments.client.affinity import Affinity, SentPrompts
from sameseed.deployments.client.attempts import Attempt, Fleet, ReplicaLost
from sameseed.deployments.client.drain import Drain
from sameseed.deployments.client.generation import ResumingGeneration, overloaded
from sameseed.deployments.cluster import rollout
from sameseed.deployments.metrics import CallerMetrics

PROBE_SECONDS = 2.0


class ClusterBackend:
    """Construct it in the loop that will use it, with settings that `app.resolve` has completed."""

    def __init__(
        self,
        settings: Settings,
        engines: DeploymentHandle[Any],
        bias_cache: DeploymentHandle[Any],
        launch: str = "",
    ) -> None:
        self.drain = Drain()
        self._settings = settings
        self._engines = engines
        self._metrics = CallerMetrics()
        self._fleet = Fleet(engines, settings.stall_timeout)
        self._sent = SentPrompts(settings)
        bias_timeout = settings.stall_timeout / HEARTBEATS_PER_STALL_TIMEOUT
        self._biases = BiasClient(bias_cache, settings.bias_cache_bytes, bias_timeout, self._metrics)
        replicas = settings.max_replicas or settings.replicas or 1
        self._capacity = (slots_of(settings) + settings.max_queue) * replicas
        self.digest = planning_digest(settings, launch)
        self._awaiting_admission = 0

    async def normalize_bias(self, raw: bytes, vocabulary: Vocabulary) -> PackedBias | None:
        return await self._biases.normalize(raw, vocabulary)

    async def generate(
        self,
        requests: list[Request],
        *,
        request_id: str,
        stream: bool,
        interval: int | None,
        chat_opening: bytes | None = None,
    ) -> ResumingGeneration:
        self.drain.refuse_if_begun()
        submission = Submission(
            requests=requests, stream=stream, interval=interval if stream else None, edition=self.digest
        )
        is_cacheable = requests and self._settings.prefix_cache
        affinity = Affinity(self._sent, requests[0], chat_opening) if is_cacheable else None
        generation = ResumingGeneration(
            self._fleet, self._settings, self._metrics, self.drain, submission, request_id, affinity
        )
        self._awaiting_admission += 1
        try:
            # Replicas enforce `max_queue`. This limits the requests that wait while none is running.
            if self._awaiting_admission > self._capacity:
                raise overloaded()
            await generation.start()
        except RequestError as error:
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                self._metrics.overloads.inc()
            raise
        finally:
            self._awaiting_admission -= 1
        return generation

    async def ready(self) -> bool:
        if self.drain.begun:
            return False
        if self._settings.min_replicas == 0:  # a probe sent to the engines would scale them up from zero
            return not await rollout.engines_cannot_start(self._engines.app_name)
        async for usable in self._probe_engines():
            if usable:
                return True
        return False

    async def count_usable_engines(self) -> int:
        return sum([usable async for usable in self._probe_engines()])

    async def superseded(self) -> bool:
        """Whether an update has left only engines with another `planning_digest`."""
        answers = set() if self.drain.begun else {usable async for usable in self._probe_engines()}
        return answers == {False}

    async def _probe_engines(self) -> AsyncIterator[bool]:
        """For each engine that answers, whether it has our `planning_digest`."""
        probe = Submission(requests=[], edition=self.digest, skip_queue_limit=True)
        asked: frozenset[str] = frozenset()
        while True:
            attempt, answer = Attempt(self._fleet, probe, asked), None
            with suppress(TimeoutError, ReplicaLost), closing(attempt):
                async with asyncio.timeout(PROBE_SECONDS):
                    answer = await attempt.first_message()
                    await attempt.finish()
            if answer is not None:
                yield not isinstance(answer, Refusal)
            if not attempt.alternatives:
                return
            asked |= {str(attempt.replica)}
