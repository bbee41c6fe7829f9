"""What each of our replicas does to its own process when it starts."""

import functools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from sameseed.core.logs import LogFormat, formatter
from sameseed.deployments import ray_private
from sameseed.deployments.cluster.cluster import DIRECT_GRPC, restore_home

LOOPBACK = "127.0.0.1"


def prepare_process(log_format: LogFormat = "text") -> None:
    restore_home()
    os.environ.update(DIRECT_GRPC)
    _log_to_the_driver(log_format)
    if ray.util.get_node_ip_address() == LOOPBACK:
        ray_private.bind_replica_grpc_to(LOOPBACK)


@contextmanager
def without_torch() -> Iterator[None]:
    """Hide torch from transformers, which would spend seconds and 230 MB importing it for a tokenizer."""
    if "torch" in sys.modules:
        yield
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it warns that torch is missing
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


class _ForwardedFormatter(logging.Formatter):
    """Ray's driver cuts or hides a line that holds one of its marks, and a client's header could hold one.

    Clients' text is always logged as a JSON string, so a mark can be broken by escaping its first character.
    """

    def __init__(self, log_format: LogFormat) -> None:
        self._format = formatter(log_format).format

    def format(self, record: logging.LogRecord) -> str:
        line = self._format(record)
        for mark in ray_private.LOG_MARKS:
            while mark in line:  # marks may overlap
                line = line.replace(mark, f"\\u{ord(mark[0]):04x}{mark[1:]}")
        return line


@functools.cache
def _log_to_the_driver(log_format: LogFormat) -> None:
    """Log to the real stderr, which Ray forwards to the driver. Serve may have redirected `sys.stderr`."""
    handler = logging.StreamHandler(sys.__stderr__)
    handler.setFormatter(_ForwardedFormatter(log_format))
    logger = logging.getLogger("sameseed")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
