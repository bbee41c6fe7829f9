"""Taking down the application that a driver deployed."""

import asyncio
import time
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from sameseed.deployments import ray_private

POLL_SECONDS = 0.4
DRAIN_MARGIN_SECONDS = 5  # for an ingress to write its last events after `drain_timeout`
FLUSH_SECONDS = 1  # for the proxy to pass them on


def drain(application: str, drain_timeout: float) -> None:
    """Have every ingress refuse new requests and finish the open ones.

    To delete the application would also drain it, but Serve's proxy would answer a bare 404 meanwhile.
    """

    async def drain_each_ingress() -> None:
        try:
            async with asyncio.timeout(drain_timeout + DRAIN_MARGIN_SECONDS):
                ingresses = serve.get_deployment_handle("Ingress", application)
                await ingresses.broadcast("drain").results_async(return_exceptions=True)
        finally:
            await ray_private.shut_down_handles()

    # The cluster or the application may be gone, and an ingress frozen.
    with suppress(RayError, RayServeException, KeyError, TimeoutError):
        asyncio.run(drain_each_ingress())
        time.sleep(FLUSH_SECONDS)


def delete(application: str, wait_seconds: float) -> None:
    with suppress(RayError):
        ray_private.delete_without_waiting(application)
        deadline = time.monotonic() + wait_seconds
        while time.monotonic() < deadline and application in serve.status().applications:
            time.sleep(POLL_SECONDS)
