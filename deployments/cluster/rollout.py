"""Orders an update, so that the old version serves until both halves of the new one have loaded.

Serve replaces each deployment on its own, and stops an old replica once a new one's constructor returns. An
ingress can use only engines that share its `calls.planning_digest`, so if only one half of a new version
could load, nothing would serve. Each half's constructor therefore waits here for the other.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ray import serve
from ray.serve.schema import DeploymentStatusOverview

from sameseed.deployments import ray_private

NAMESPACE = "sameseed-ingresses"
# Ray's key-value store holds the digests of the latest ingress to load, and of the latest to take traffic.
# Earlier ones are forgotten, since a version that loaded once may not load when it is rolled back to.
LOADED, SERVING = "loaded", "serving"
POLL_SECONDS = 0.5


async def wait_for_an_ingress(digest: bytes) -> None:
    while all(ray_private.kv_get(NAMESPACE, _key(stage)) != digest.hex() for stage in (LOADED, SERVING)):  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)


async def wait_for_engines(digest: bytes, count_usable: Callable[[], Awaitable[int]]) -> None:
    """Return once this ingress can use half of the running engines, or when none runs.

    To take over at the first new engine would send it the traffic of all.
    """
    application = serve.get_replica_context().app_name
    while True:
        ray_private.kv_put(NAMESPACE, _key(LOADED), digest.hex())
        if status := await engine_status(application):
            running = _running(status)
            if running == 0 or 2 * await count_usable() >= running:
                break
        await asyncio.sleep(POLL_SECONDS)
    ray_private.kv_put(NAMESPACE, _key(SERVING), digest.hex())


async def engines_cannot_start(application: str) -> bool:
    """Whether no engine runs, and the last ones failed to start, in a deployment or in scaling up."""
    status = await engine_status(application)
    if status is None or _running(status):
        return False
    return status.status == "DEPLOY_FAILED" or status.status_trigger == "REPLICA_STARTUP_FAILED"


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


def _key(stage: str) -> str:
    return f"{serve.get_replica_context().app_name} {stage}"
