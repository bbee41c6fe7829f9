import asyncio
import json

import pytest

from sameseed.core.errors import RequestError
from sameseed.deployments.bias_cache.bias_store import BiasStore
from sameseed.frontend.bias import normalize

VOCABULARY = 8000


class Lists:
    def __init__(self, capacity=1 << 20):
        self.store = BiasStore(capacity)
        self.packed = 0

    async def get(self, entries):
        raw = json.dumps(entries).encode()

        async def pack():
            self.packed += 1
            await asyncio.sleep(0)
            return normalize(raw, VOCABULARY)

        return await self.store.get(raw, pack)


def test_simultaneous_callers_share_one_packing_even_if_the_first_leaves():
    async def scenario(lists):
        first, *others = [asyncio.create_task(lists.get({"1": 5})) for _ in range(5)]
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others)

    lists = Lists()
    assert asyncio.run(scenario(lists)) == [normalize(b'{"1": 5}', VOCABULARY)] * 4
    assert lists.packed == 1


def test_lists_that_mean_the_same_share_one_copy():
    lists = Lists()
    first = asyncio.run(lists.get({"1": 5, "2": -100}))
    size = lists.store.size
    assert asyncio.run(lists.get([[2, False], [1, 5.0]])) is first
    assert lists.store.size - size < len(first.bans)


def test_a_bad_list_is_never_kept():
    lists = Lists()
    for _ in range(2):
        with pytest.raises(RequestError, match="cat"):
            asyncio.run(lists.get({"cat": 1}))
    assert (lists.packed, lists.store.size) == (2, 0)


def test_the_least_recently_used_lists_make_room():
    async def scenario(lists):
        for token in range(1, 50):
            await lists.get({"0": -100})
            await lists.get({str(token): -100})
            assert lists.store.size <= 5000

    lists = Lists(capacity=5000)
    asyncio.run(scenario(lists))
    assert lists.packed == 50
    assert b'{"1": -100}' not in lists.store
