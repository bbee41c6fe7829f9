"""The deployment that normalizes each long `logit_bias` once for the whole cluster."""

import asyncio

from sameseed.core.errors import RequestError
from sameseed.core.messages import Failure, PackedBias
from sameseed.deployments import metrics
from sameseed.deployments.bias_cache.bias_store import BiasStore
from sameseed.deployments.calls import BiasAnswer
from sameseed.deployments.cluster.replica_process import prepare_process
from sameseed.frontend.bias import normalize


class BiasCache:
    def __init__(self, capacity: int) -> None:
        prepare_process()
        self._store = BiasStore(capacity)
        self._normalizations = metrics.bias_normalizations()

    async def normalize(self, key: bytes, raw: bytes, vocabulary_size: int) -> BiasAnswer:
        async def pack() -> PackedBias | None:
            self._normalizations.inc()
            return await asyncio.to_thread(normalize, raw, vocabulary_size)

        try:
            return await self._store.get(key, pack)
        except RequestError as error:
            return Failure(error.message, error.param, error.status)
