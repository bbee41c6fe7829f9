"""Keeps each `ServerState`, and the adapters' content, in the cluster's key-value store.

That store outlasts every replica and Serve's controller. Its one atomic operation is to create a key, so each
state has a key of its own number, and of two concurrent changes one creates it and the other tries again.
"""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from sameseed.core.checkpoint.adapter import Adapter
from sameseed.deployments import ray_private
from sameseed.frontend.admin.state import ServerState, StoredAdapter

NAMESPACE = "sameseed-state"  # each key starts with its launch
PIECE_BYTES = 16 << 20  # the store takes a value in one message


class StateStore:
    def __init__(self, first: ServerState) -> None:
        self.latest = first  # that this process has seen
        self._thread = ThreadPoolExecutor(1, "sameseed-state")  # so no lookup waits behind other work

    async def read(self) -> ServerState:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._catch_up)
        return self.latest

    async def change(self, edit: Callable[[ServerState], ServerState]) -> ServerState:
        """Returns the state that was replaced. `edit` may be called again, on a later one."""
        while True:
            before = await self.read()
            after = replace(edit(before), number=before.number + 1)
            if await asyncio.to_thread(self._commit, before, after):
                return before

    def _catch_up(self) -> None:
        """Strides double, so that a new process need not walk through every change."""
        number, stride = self.latest.number, 1
        while (data := ray_private.kv_read(NAMESPACE, self._key(number + stride))) is not None or stride > 1:
            number, stride = (number, 1) if data is None else (number + stride, 2 * stride)
            if data:
                self.latest = msgspec.msgpack.decode(data, type=ServerState)

    def _commit(self, before: ServerState, after: ServerState) -> bool:
        if not ray_private.kv_create(NAMESPACE, self._key(after.number), msgspec.msgpack.encode(after)):
            return False
        # Emptied, not deleted: a slow process could create a deleted key again.
        ray_private.kv_put(NAMESPACE, self._key(before.number), b"")
        for adapter in before.stored - after.stored:
            drop_adapter(adapter)
        return True

    def _key(self, number: int) -> str:
        return f"{self.latest.launch} state {number}"


def put_adapter(launch: str, adapter: Adapter) -> StoredAdapter:
    """Each copy has new keys, so that to drop one cannot spoil a concurrent load of the same content."""
    data, prefix = msgspec.msgpack.encode(adapter), f"{launch} adapter {secrets.token_hex(8)}"
    starts = {f"{prefix} {start}": start for start in range(0, len(data), PIECE_BYTES)}
    for key, start in starts.items():
        ray_private.kv_put(NAMESPACE, key, data[start : start + PIECE_BYTES])
    return StoredAdapter(adapter.digest, tuple(starts))


def get_adapter(stored: StoredAdapter) -> Adapter | None:
    """None if it has been dropped."""
    pieces = [piece for key in stored.keys if (piece := ray_private.kv_read(NAMESPACE, key))]
    return msgspec.msgpack.decode(b"".join(pieces), type=Adapter) if len(pieces) == len(stored.keys) else None


def drop_adapter(stored: StoredAdapter) -> None:
    for key in stored.keys:
        ray_private.kv_delete(NAMESPACE, key)


def drop_launch(launch: str) -> None:
    ray_private.kv_delete(NAMESPACE, f"{launch} ", as_prefix=True)
