"""Orders an update, so that the old version serves until both halves of the new one have loaded.

Serve replaces each deployment on its own, and stops an old replica once a new one's constructor returns. An
ingress can use only engines of its edition (`calls.planning_digest`), so if only one half of a new version
could load, nothing would serve. Each half's constructor therefore waits here for the other.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ray import serve
from ray.serve.schema import DeploymentStatusOverview

from sameseed.deployments import ray_private

NAMESPACE = "sameseed-editions"
POLL_SECONDS = 0.5


def announce_ingress(edition: bytes) -> None:
    ray_private.kv_put(NAMESPACE, _key(edition), "loaded")


async def wait_for_an_ingress(edition: bytes) -> None:
    while ray_private.kv_get(NAMESPACE, _key(edition)) is None:  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)


async def wait_for_engines(count_usable: Callable[[], Awaitable[int]]) -> None:
    """Return once this ingress can use half of the running engines, or when none runs.

    To take over at the first new engine would send it the traffic of all.
    """
    application = serve.get_replica_context().app_name
    while True:
        if status := await engine_status(application):
            running = _running(status)
            if running == 0 or 2 * await count_usable() >= running:
                return
        await asyncio.sleep(POLL_SECONDS)


async def engines_cannot_start(application: str) -> bool:
    """Whether no engine runs, and Serve has given up starting one."""
    status = await engine_status(application)
    return status is not None and status.status == "DEPLOY_FAILED" and _running(status) == 0


async def engine_status(application: str) -> DeploymentStatusOverview | None:
    """None if the application is gone, or if Serve is stopping this replica and has ended its threads."""
    with suppress(KeyError, RuntimeError):
        status = await asyncio.to_thread(serve.status)
        return status.applications[application].deployments["EngineReplica"]
    return None


def _running(status: DeploymentStatusOverview) -> int:
    """Replicas in Serve's other states, such as RECOVERING, take calls too."""
    states = status.replica_states
    return sum(count for state, count in states.items() if state not in ("STARTING", "STOPPING"))


def _key(edition: bytes) -> str:
    return f"{serve.get_replica_context().app_name} {edition.hex()}"
