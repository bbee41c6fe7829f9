"""What a starting engine is doing, passed to the driver through the cluster's key-value store."""

from ray import serve

from sameseed.deployments import ray_private

NAMESPACE = "sameseed-progress"


def write(message: str) -> None:
    ray_private.kv_put(NAMESPACE, serve.get_replica_context().app_name, message)


def read(application: str) -> str | None:
    return ray_private.kv_get(NAMESPACE, application)


def clear(application: str) -> None:
    ray_private.kv_delete(NAMESPACE, application)
