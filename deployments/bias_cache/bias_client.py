"""Where an ingress gets a packed bias list: its own memory, then `BiasCache`, then its own work."""

import asyncio
import contextvars
import logging
import time
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from sameseed.core.errors import RequestError
from sameseed.core.messages import Failure, PackedBias
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.deployments import ray_private
from sameseed.deployments.bias_cache.bias_store import BiasStore
from sameseed.deployments.metrics import CallerMetrics
from sameseed.frontend.bias import normalize, raw_digest

logger = logging.getLogger(__name__)

CACHED_FROM_BYTES = 1024
REST_SECONDS = 5.0  # after a failure, so that not every new list waits on a dead cache


class BiasClient:
    def __init__(
        self, cache: DeploymentHandle[Any], capacity: int, patience: float, metrics: CallerMetrics
    ) -> None:
        self._cache = ray_private.over_actor_calls(cache.options(method_name="normalize"))
        self._store = BiasStore(capacity)
        self._patience = patience
        self._metrics = metrics
        self._rest_until = 0.0

    async def normalize(self, raw: bytes, vocabulary: Vocabulary) -> PackedBias | None:
        if len(raw) < CACHED_FROM_BYTES:
            return normalize(raw, vocabulary.size)
        key = raw_digest(raw, vocabulary)
        self._metrics.bias_queries.inc()
        if key in self._store:
            self._metrics.bias_hits.inc()
        return await self._store.get(key, lambda: self._pack(key, bytes(raw), vocabulary.size))

    async def _pack(self, key: bytes, raw: bytes, vocabulary_size: int) -> PackedBias | None:
        if time.monotonic() >= self._rest_until:
            try:
                return await self._ask_cache(key, raw, vocabulary_size)
            except (TimeoutError, RayError, RayServeException) as error:
                logger.warning("BiasCache failed with %s, so lists are packed here.", type(error).__name__)
                self._rest_until = time.monotonic() + REST_SECONDS
        self._metrics.bias_normalizations.inc()
        return await asyncio.to_thread(normalize, raw, vocabulary_size)

    async def _ask_cache(self, key: bytes, raw: bytes, vocabulary_size: int) -> PackedBias | None:
        # Outside the request's context, or Serve would cancel this shared call when that client leaves.
        call: Any = contextvars.Context().run(self._cache.remote, key, raw, vocabulary_size)
        try:
            async with asyncio.timeout(self._patience):
                answer: PackedBias | Failure | None = await call
        except TimeoutError:
            with suppress(Exception):
                call.cancel()
            raise
        if isinstance(answer, Failure):
            raise RequestError(answer.message, answer.param, answer.status)
        return answer
