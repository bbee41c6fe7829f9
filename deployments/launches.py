"""A launch is one deployed version of an application. It owns a `ServerState`, and the copies it names.

When a Serve config is deployed again after a failed update, Serve builds it anew, but keeps the replicas that
still run it. Those and later ones must agree. So a launch's name starts with a lineage, which is the same for
equal configs, and all replicas of a lineage join the first of its launches.
"""

import asyncio
import hashlib
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
from ray import serve

from sameseed.core.checkpoint.adapter import Adapter
from sameseed.core.settings import Settings
from sameseed.deployments import ray_private, state_store
from sameseed.deployments.calls import keeps_state
from sameseed.frontend.admin.folders import COPIES
from sameseed.frontend.admin.state import ServerState

NAMESPACE = "sameseed-launches"  # each key is an application and a lineage
POLL_SECONDS = 2.0


class _Record(msgspec.Struct):
    first: ServerState
    admin_root: str | None


def begin(adapters: Mapping[str, Adapter], config: object = None) -> ServerState:
    """A new launch's first state. `config` is all that tells one Serve config from another."""
    distinct = {adapter.digest: adapter for adapter in adapters.values()}
    lineage = hashlib.sha256(repr((config or secrets.token_hex(), list(distinct))).encode()).hexdigest()
    launch = f"{lineage[:16]}-{secrets.token_hex(8)}"
    stored = {digest: state_store.put_adapter(launch, adapter) for digest, adapter in distinct.items()}
    return ServerState(launch, adapters={name: stored[adapter.digest] for name, adapter in adapters.items()})


def join(own: ServerState, settings: Settings) -> ServerState:
    """The first state that this replica must start from."""
    if not keeps_state(settings):
        return own
    ray_private.kv_create(NAMESPACE, _key(own), msgspec.msgpack.encode(_Record(own, settings.admin_root)))
    record = _read(_key(own))
    if record is None or record.first.launch == own.launch:
        return own
    state_store.drop_launch(own.launch)
    return record.first


async def forget_replaced(first: ServerState) -> None:
    """Forget the application's other launches once the update is over. Until then it can be rolled back."""
    application = serve.get_replica_context().app_name
    keys = set(await asyncio.to_thread(ray_private.kv_keys, NAMESPACE, f"{application}\n")) - {_key(first)}
    while keys and (status := (await asyncio.to_thread(serve.status)).applications.get(application)):
        if status.status == "RUNNING":
            await asyncio.to_thread(_forget, keys.pop())
        else:
            await asyncio.sleep(POLL_SECONDS)


def forget_all(application: str) -> None:
    for key in ray_private.kv_keys(NAMESPACE, f"{application}\n"):
        _forget(key)


def forget_deleted() -> None:
    """Or an application that is deleted and deployed again would go on from its old state."""
    for key in ray_private.kv_keys(NAMESPACE, ""):
        try:
            serve.get_deployment_handle("EngineReplica", key.rpartition("\n")[0])
        except KeyError:
            _forget(key)


def _forget(key: str) -> None:
    if record := _read(key):
        if record.admin_root:
            shutil.rmtree(
                Path(record.admin_root, COPIES, record.first.launch).expanduser(), ignore_errors=True
            )
        state_store.drop_launch(record.first.launch)
        ray_private.kv_delete(NAMESPACE, key)


def _read(key: str) -> _Record | None:
    data = ray_private.kv_read(NAMESPACE, key)
    return msgspec.msgpack.decode(data, type=_Record) if data else None


def _key(state: ServerState) -> str:
    return f"{serve.get_replica_context().app_name}\n{state.launch.partition('-')[0]}"
