"""What each of our replicas does to its own process when it starts."""

import functools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica

from sameseed.deployments.cluster.cluster import restore_home

LOOPBACK = "127.0.0.1"


def prepare_process() -> None:
    restore_home()
    _log_to_the_driver()
    if ray.util.get_node_ip_address() == LOOPBACK:
        _listen_on_loopback()


@contextmanager
def without_torch() -> Iterator[None]:
    """transformers imports torch if it finds it: seconds and 230 MB that a tokenizer has no use for."""
    if "torch" in sys.modules:
        yield
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it warns that torch is missing
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


@functools.cache
def _log_to_the_driver() -> None:
    """Ray forwards a worker's real standard error. Serve may have pointed `sys.stderr` at a file."""
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("sameseed")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _listen_on_loopback() -> None:
    """After our constructor, Serve opens a gRPC port on every interface, and has no option against it."""

    def add_port(server: Any, _every_interface: str) -> Any:
        return add_port_to_grpc_server(server, f"{LOOPBACK}:0")

    replica.add_port_to_grpc_server = add_port  # type: ignore[attr-defined]
