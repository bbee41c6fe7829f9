"""What a starting engine is doing, passed to the driver through the cluster's key-value store."""

from ray import serve
from ray.experimental import internal_kv

NAMESPACE = "sameseed-progress"


def write(message: str) -> None:
    internal_kv._internal_kv_put(serve.get_replica_context().app_name, message, namespace=NAMESPACE)


def read(application: str) -> str | None:
    message = internal_kv._internal_kv_get(application, namespace=NAMESPACE)
    return None if message is None else message.decode()


def clear(application: str) -> None:
    internal_kv._internal_kv_del(application, namespace=NAMESPACE)
