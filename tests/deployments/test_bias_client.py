import asyncio
import json
from unittest.mock import Mock

import pytest
from ray.exceptions import ActorDiedError

from sameseed.deployments.bias_cache import bias_client
from sameseed.frontend.bias import normalize
from tests.deployments.clock import Clock


@pytest.mark.parametrize("error", [ActorDiedError(), None], ids=["dead", "silent"])
def test_lists_are_packed_locally_when_the_cache_fails_and_it_is_asked_again_later(monkeypatch, small, error):
    def remote(*_):
        calls.append(call := asyncio.Future())
        if error:
            call.set_exception(error)
        return call

    calls, clock, handle = [], Clock(), Mock(remote=remote)
    handle.options.return_value = handle
    monkeypatch.setattr(bias_client, "time", clock)
    client = bias_client.BiasClient(handle, capacity=1 << 20, timeout=0, metrics=Mock())
    for seconds, times_asked in [(0, 1), (bias_client.SKIP_SECONDS - 1, 1), (bias_client.SKIP_SECONDS, 2)]:
        clock.now, raw = seconds, json.dumps(dict.fromkeys(range(200), seconds + 1)).encode()
        assert asyncio.run(client.normalize(raw, small)) == normalize(raw, small.size)
        assert len(calls) == times_asked
