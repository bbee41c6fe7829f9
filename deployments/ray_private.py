"""Every use of Ray's private API, so that an upgrade of Ray has one file to review.

Importing this module imports Ray, which reads its environment then: see `cluster.connected`.
"""

import logging
from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private.ray_constants import LOG_PREFIX_INFO_MESSAGE
from ray.experimental import internal_kv
from ray.experimental.tqdm_ray import RAY_TQDM_MAGIC
from ray.serve._private import replica
from ray.serve.config import ProxyLocation
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

# What Ray's driver looks for in each line that it forwards from a replica.
LOG_MARKS = (LOG_PREFIX_INFO_MESSAGE, RAY_TQDM_MAGIC)


def metrics_options(port: int | None) -> dict[str, Any]:
    """Arguments of `ray.init` that export metrics on `port`, or without one collect none."""
    return {"_metrics_export_port": port, "_system_config": {"enable_metrics_collection": port is not None}}


def serve_is_running() -> bool:
    return _get_global_client(raise_if_no_controller_running=False) is not None


def serve_http_address() -> tuple[str, int] | None:
    """The host and port of the running Serve, or None if it was started without proxies."""
    client: Any = _get_global_client()
    if ray.get(client._controller.get_proxy_location.remote()) == ProxyLocation.Disabled:
        return None
    return client.http_config.host, client.http_config.port


def delete_without_waiting(application: str) -> None:
    serve.delete(application, _blocking=False)


async def shut_down_handles() -> None:
    """Stop the routers of all deployment handles in this process."""
    client: Any = _get_global_client()
    await client.shutdown_cached_handles_async()
    # Serve's long poll outlives the routers, and would log their closed event loop as an error.
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)


def over_actor_calls(handle: DeploymentHandle[Any]) -> DeploymentHandle[Any]:
    return handle.options(_by_reference=True)


def over_grpc(handle: DeploymentHandle[Any]) -> DeploymentHandle[Any]:
    return handle.options(_by_reference=False, response_serialization="pickle")


def bind_replica_grpc_to(host: str) -> None:
    """After our constructor, Serve opens a gRPC port on every interface, and has no option to change that."""

    def add_port(server: Any, _every_interface: str) -> Any:
        return add_port_to_grpc_server(server, f"{host}:0")

    replica.add_port_to_grpc_server = add_port  # type: ignore[attr-defined]


def kv_put(namespace: str, key: str, value: str | bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=namespace)


def kv_create(namespace: str, key: str, value: bytes) -> bool:
    """False, and no change, if the key exists."""
    return not internal_kv._internal_kv_put(key, value, overwrite=False, namespace=namespace)


def kv_read(namespace: str, key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=namespace)
    return value


def kv_get(namespace: str, key: str) -> str | None:
    value = kv_read(namespace, key)
    return None if value is None else value.decode()


def kv_keys(namespace: str, prefix: str) -> list[str]:
    return [key.decode() for key in internal_kv._internal_kv_list(prefix, namespace=namespace)]


def kv_delete(namespace: str, key: str, *, as_prefix: bool = False) -> None:
    internal_kv._internal_kv_del(key, del_by_prefix=as_prefix, namespace=namespace)
