"""How a caller gets a packed bias list: from its own cache, else from `BiasCache`, else by packing it."""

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
from sameseed.deployments.calls import BiasAnswer
from sameseed.deployments.metrics import CallerMetrics
from sameseed.frontend.bias import normalize, raw_digest

logger = logging.getLogger(__name__)

MIN_CACHED_BYTES = 1024  # a shorter list is packed on the spot
SKIP_SECONDS = 5.0  # `BiasCache` is skipped this long after a failure, so that few requests wait on it


class BiasClient:
    def __init__(
        self, cache: DeploymentHandle[Any], capacity: int, timeout: float, metrics: CallerMetrics
    ) -> None:
        self._cache = ray_private.over_actor_calls(cache.options(method_name="normalize"))
        self._store = BiasStore(capacity)
        self._timeout = timeout
        self._metrics = metrics
        self._skip_until = 0.0

    async def normalize(self, raw: bytes, vocabulary: Vocabulary) -> PackedBias | None:
        if len(raw) < MIN_CACHED_BYTES:
            return normalize(raw, vocabulary.size)
        key = raw_digest(raw, vocabulary)
        self._metrics.bias_queries.inc()
        if key in self._store:
            self._metrics.bias_hits.inc()
        return await self._store.get(key, lambda: self._pack(key, bytes(raw), vocabulary.size))

    async def _pack(self, key: bytes, raw: bytes, vocabulary_size: int) -> PackedBias | None:
        if time.monotonic() >= self._skip_until:
            try:
                return await self._ask_cache(key, raw, vocabulary_size)
            except (TimeoutError, RayError, RayServeException) as error:
                logger.warning("BiasCache failed with %s, so lists are packed here.", type(error).__name__)
                self._skip_until = time.monotonic() + SKIP_SECONDS
        self._metrics.bias_normalizations.inc()
        return await asyncio.to_thread(normalize, raw, vocabulary_size)

    async def _ask_cache(self, key: bytes, raw: bytes, vocabulary_size: int) -> PackedBias | None:
        # Outside the request's context, or Serve would cancel this shared call when that client leaves.
        call: Any = contextvars.Context().run(self._cache.remote, key, raw, vocabulary_size)
        try:
            async with asyncio.timeout(self._timeout):
                answer: BiasAnswer = await call
        except TimeoutError:
            with suppress(Exception):
                call.cancel()
            raise
        if isinstance(answer, Failure):
            raise RequestError(answer.message, answer.param, answer.status)
        return answer
