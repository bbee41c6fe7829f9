"""An LRU cache of packed bias lists, keyed by the digest of their raw JSON and limited in bytes."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any

from sameseed.core.messages import PackedBias

ENTRY_BYTES = 256  # the overhead of one entry: its key and dict slots

Packer = Callable[[], Coroutine[Any, Any, PackedBias | None]]


class BiasStore:
    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._by_key: OrderedDict[bytes, PackedBias | None] = OrderedDict()
        # Raw lists that mean the same share one packed copy.
        self._by_digest: dict[bytes, PackedBias] = {}
        self._users: Counter[bytes] = Counter()
        self._pending: dict[bytes, asyncio.Task[PackedBias | None]] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key or key in self._pending

    async def get(self, key: bytes, pack: Packer) -> PackedBias | None:
        """Concurrent callers share one `pack` call, and any error that it raises. Errors are not cached."""
        if key in self._by_key:
            self._by_key.move_to_end(key)
            return self._by_key[key]
        if key not in self._pending:
            self._pending[key] = asyncio.create_task(self._fill(key, pack))
        return await asyncio.shield(self._pending[key])  # cancelling one caller must not fail the others

    async def _fill(self, key: bytes, pack: Packer) -> PackedBias | None:
        try:
            packed = await pack()
        finally:
            del self._pending[key]
        self._by_key[key] = packed = packed and self._share(packed)
        self.size += ENTRY_BYTES
        while self.size > self._capacity:
            self._evict()
        return packed

    def _share(self, packed: PackedBias) -> PackedBias:
        if packed.digest not in self._by_digest:
            self._by_digest[packed.digest] = packed
            self.size += _size(packed)
        self._users[packed.digest] += 1
        return self._by_digest[packed.digest]

    def _evict(self) -> None:
        _, packed = self._by_key.popitem(last=False)
        self.size -= ENTRY_BYTES
        if packed is None:
            return
        self._users[packed.digest] -= 1
        if self._users[packed.digest] == 0:
            del self._users[packed.digest], self._by_digest[packed.digest]
            self.size -= _size(packed)


def _size(packed: PackedBias) -> int:
    return len(packed.bans) + len(packed.ids) + len(packed.values)
