"""The deployment that serves HTTP: the frontend, with the engine replicas as its backend."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import Settings
from sameseed.core.settings.configuration import KEYS, read_environment
from sameseed.deployments import launches
from sameseed.deployments.client.cluster_backend import ClusterBackend
from sameseed.deployments.client.cluster_control import ClusterControl
from sameseed.deployments.cluster import rollout
from sameseed.deployments.cluster.replica_process import prepare_process, without_torch
from sameseed.deployments.handover import Handover, replay
from sameseed.frontend.admin.state import ServerState


class Ingress:
    def __init__(
        self,
        settings: Settings,
        first: ServerState,
        engines: DeploymentHandle[Any],
        bias_cache: DeploymentHandle[Any],
        prefer_node_keys: bool,
    ) -> None:
        prepare_process(settings.log_format)
        first = launches.join(first, settings)
        self._settings, self._first = _with_node_keys(settings, prefer_node_keys), first
        self._backend = ClusterBackend(settings, engines, bias_cache, first.launch)
        self._control = (
            ClusterControl(settings, first, engines, self._backend) if settings.admin_routes else None
        )
        self._open_requests: set[asyncio.Event] = set()  # each is set when its response has ended

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        with without_torch():
            from sameseed.frontend.http import build_web_app  # late, to keep it out of the driver

            checkpoint = open_checkpoint(self._settings.model, self._settings.revision)
            self._web_app = build_web_app(
                self._settings, checkpoint, self._backend, self._first.digests, self._control
            )
        self._web_app.add_middleware(Handover, self._backend, self._settings.replica_timeout)
        self._web_app.add_middleware(self._track_requests)
        await rollout.wait_for_engines(self._backend.digest, self._backend.count_usable_engines)
        self._tidying = asyncio.create_task(launches.forget_replaced(self._first))
        return self._web_app

    async def take_over(self, request: Scope, body: bytes) -> AsyncIterator[Message]:
        """Answer a request that reached an older ingress. An empty response declines it."""
        if not await self._backend.superseded():
            async for message in replay(self._web_app, request, body):
                yield message

    async def drain(self) -> None:
        """Refuse new requests, and return when the open ones have ended, within `drain_timeout`."""
        self._backend.drain.begin(self._settings.drain_timeout)
        for ended in list(self._open_requests):
            await ended.wait()

    def _track_requests(self, app: ASGIApp) -> ASGIApp:
        async def tracked(scope: Scope, receive: Receive, send: Send) -> None:
            ended = asyncio.Event()
            if scope["type"] == "http":
                self._open_requests.add(ended)
            try:
                await app(scope, receive, send)
            finally:
                self._open_requests.discard(ended)
                ended.set()

        return tracked


def _with_node_keys(settings: Settings, prefer_node_keys: bool) -> Settings:
    """Under a Serve config, the keys in `settings` came from the environment in which `build` ran.

    They may have been revoked since, so there the keys in this node's environment come first.
    """
    node, keys = read_environment(), {}
    for name in KEYS:
        given, on_node = getattr(settings, name), node.get(name, ())
        keys[name] = (on_node or given) if prefer_node_keys else (given or on_node)
    return replace(settings, **keys)
