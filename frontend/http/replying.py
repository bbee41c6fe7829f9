"""Reads a body within its size limit, and sends the response until the client disconnects."""

import asyncio
from collections.abc import Coroutine
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sameseed.core.errors import RequestError
from sameseed.frontend.body import wire
from sameseed.frontend.dialects.base import Dialect
from sameseed.frontend.http.request_log import LogEntry
from sameseed.frontend.service.exchange import Exchange, Notices
from sameseed.frontend.service.service import Reader, Service

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx buffers the events
}
_MAX_NAMES_IN_A_HEADER = 32
_PING_SECONDS = 10.0
_SLICE_BYTES = 1 << 20
_SLICE_SECONDS = 0.01  # Serve's `send` never waits for the proxy, so slices sent faster would pile up


def json_response(value: Any, notices: Notices | None = None) -> Response:
    body = value if isinstance(value, bytes) else wire.encode(value)
    return _JsonResponse(body, headers=_notice_headers(notices or {}))


class _JsonResponse(Response):
    media_type = "application/json"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_in_slices(send, bytes(self.body), more=False)


async def read_body(request: Request, service: Service) -> bytes:
    if (declared := request.headers.get("content-length", "")).isdecimal():
        service.check_body_size(int(declared))
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            service.check_body_size(size := size + len(chunk))
            chunks.append(chunk)
    except ClientDisconnect:
        raise RequestError("The connection closed before the end of the body.") from None
    return b"".join(chunks)


class GeneratedResponse(Response):
    """Sends its status only once the request is admitted, and cancels the request if the client leaves."""

    def __init__(self, service: Service, reader: Reader[Dialect], body: bytes) -> None:
        super().__init__()
        self._service, self._reader, self._request_body = service, reader, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _while_connected(self._reply(scope, receive, send), receive)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry: LogEntry = scope["sameseed.log_entry"]
        async with self._service.exchange(self._reader, self._request_body, entry.request_id) as exchange:
            entry.exchange = exchange
            if exchange.dialect.delivery.stream:
                await _stream(exchange, send)
            else:
                await json_response(await exchange.whole(), exchange.notices)(scope, receive, send)


async def _stream(exchange: Exchange, send: Send) -> None:
    headers = _STREAM_HEADERS | _notice_headers(exchange.notices)
    raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
    sending = asyncio.Lock()  # a ping must not come between the slices of an event
    pings = asyncio.create_task(_ping(exchange, send, sending))
    try:
        async for data in exchange.events():
            async with sending:
                await _send_in_slices(send, data, more=not exchange.answer.done)
    finally:
        pings.cancel()


async def _ping(exchange: Exchange, send: Send, sending: asyncio.Lock) -> None:
    """A stream is silent while its request waits, its prompt is read, or a call is being written."""
    while exchange.dialect.ping:
        await asyncio.sleep(_PING_SECONDS)
        async with sending:
            if not exchange.answer.done:
                await _send_in_slices(send, exchange.dialect.ping, more=True)


async def _send_in_slices(send: Send, data: bytes, more: bool) -> None:
    """Serve makes about four copies of each message on its way to the client, so none may be large."""
    for start in range(0, len(data), _SLICE_BYTES):
        if start:
            await asyncio.sleep(_SLICE_SECONDS)
        end = start + _SLICE_BYTES
        message = {"type": "http.response.body", "body": data[start:end]}
        await send(message | {"more_body": more or end < len(data)})


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancel `work` on a disconnect. Serve does so too, but a client can switch that off with a header."""
    task = asyncio.create_task(work)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    watcher = asyncio.create_task(watch())
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        task.cancel()
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def _notice_headers(notices: Notices) -> dict[str, str]:
    return {
        f"x-sameseed-{kind.replace('_', '-')}": ", ".join(
            quote(name[:64], safe="") for name in names[:_MAX_NAMES_IN_A_HEADER]
        )
        for kind, names in notices.items()
        if names
    }
