"""In an update, passes the requests that an old ingress can no longer serve to a new one.

The last old engine may leave a moment before the proxy turns to the new ingress, and a request may have
reached the old one long before that, with its body still on the way.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from ray import serve
from ray.exceptions import RayError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sameseed.deployments import ray_private
from sameseed.deployments.client.cluster_backend import ClusterBackend

logger = logging.getLogger(__name__)

RETRY_SECONDS = 0.25
# The keys of an HTTP scope that ASGI defines. The others hold objects of this process.
REQUEST_KEYS = {"type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string"}
REQUEST_KEYS |= {"root_path", "headers", "client", "server"}


class Handover:
    """Middleware. It holds back a 503 if this ingress can use none of the engines, and tries others."""

    def __init__(self, app: ASGIApp, backend: ClusterBackend, timeout: float) -> None:
        self._app, self._backend, self._timeout = app, backend, timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        request = {key: scope[key] for key in REQUEST_KEYS & scope.keys()}
        chunks: list[bytes] = []
        refusal: list[Message] = []

        async def receive_and_keep() -> Message:
            message = await receive()
            chunks.append(message.get("body", b""))
            return message

        async def send_or_hold(message: Message) -> None:
            unavailable = message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE
            if refusal or (unavailable and await self._backend.superseded()):
                refusal.append(message)
            else:
                chunks.clear()
                await send(message)

        await self._app(scope, receive_and_keep, send_or_hold)
        if refusal and not await self._hand_over(request, b"".join(chunks), send):
            for message in refusal:
                await send(message)

    async def _hand_over(self, request: Scope, body: bytes, send: Send) -> bool:
        """Whether an ingress answered. Until the new one runs, these calls come back to old ones."""
        context = serve.get_replica_context()
        handle = serve.get_deployment_handle(context.deployment, context.app_name)
        handle = ray_private.over_actor_calls(handle.options(method_name="take_over", stream=True))
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            if await _relay(handle.remote(request, body), send):
                logger.info("A request that got a 503 here was answered by the new version's ingress.")
                return True
            await asyncio.sleep(RETRY_SECONDS)
        return False


async def replay(app: ASGIApp, request: Scope, body: bytes) -> AsyncIterator[Message]:
    """The new ingress's side: run the request, and yield the messages of its response."""
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    answering = asyncio.ensure_future(app(request, incoming.get, outgoing.put))
    answering.add_done_callback(lambda _: outgoing.put_nowait(None))
    try:
        while message := await outgoing.get():
            yield message
        answering.result()
    finally:
        answering.cancel()


async def _relay(response: Any, send: Send) -> bool:
    begun = False
    try:
        async for message in response:
            begun = True
            await send(message)
    except RayError:  # that ingress died, so another may be tried unless the client has part of its answer
        if begun:
            raise
    finally:
        with suppress(Exception):
            response.cancel()
    return begun
