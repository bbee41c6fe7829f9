"""Middleware for every request: assigns its id, checks the API key, formats its errors and logs it."""

import hashlib
from collections.abc import Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sameseed.core.errors import RequestError
from sameseed.frontend.body import wire
from sameseed.frontend.dialects.base import error_body
from sameseed.frontend.dialects.messages import Messages
from sameseed.frontend.dialects.triton import Triton
from sameseed.frontend.http.request_log import LogEntry
from sameseed.frontend.service.service import as_request_error

HEALTH_PATHS = ("/health", "/ready", "/health_generate", "/v2/health/live", "/v2/health/ready")
# A client can choose Serve's own x-request-id, so that one may not be unique.
REQUEST_ID_HEADER = b"x-sameseed-request-id"

_CLIENT_LEFT = 499  # nginx's status for a client that disconnected; it appears only in the log
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


class Gate:
    def __init__(self, app: ASGIApp, api_keys: Sequence[str]) -> None:
        self._app = app
        # Keys are compared as hashes, so that the time taken reveals nothing about them.
        self._positions = {hashlib.sha256(key.encode()).digest(): at for at, key in enumerate(api_keys, 1)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), Headers(scope=scope)
        scope["sameseed.log_entry"] = entry = LogEntry(f"{scope['method']} {path}", headers)
        response = _ResponseSender(send, entry)
        try:
            if path not in HEALTH_PATHS:
                entry.api_key = self._check_key(headers)
            await self._app(scope, receive, response.send)
        except Exception as error:
            refusal = as_request_error(error, entry.request_id)
            entry.error_code = refusal.code
            await response.fail(refusal, scope, receive, path)
        finally:
            if path not in HEALTH_PATHS:
                entry.write(response.outcome)

    def _check_key(self, headers: Headers) -> int | None:
        """The position of the request's key, or None on a server without keys."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if position := self._positions.get(hashlib.sha256(key.strip().encode("latin-1")).digest()):
                return position
        if self._positions:
            message = "This server needs a valid API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise RequestError(message, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
        return None


class _ResponseSender:
    """Wraps ASGI's `send`. An error is a status if none has been sent yet, and else a stream's last event."""

    def __init__(self, send: Send, entry: LogEntry) -> None:
        self._send, self._entry = send, entry
        self._status: int | None = None
        self._ended = False

    @property
    def outcome(self) -> int:
        return self._status if self._status and self._ended else _CLIENT_LEFT

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            message["headers"] = [*message["headers"], (REQUEST_ID_HEADER, self._entry.request_id.encode())]
        elif not message.get("more_body"):
            self._ended = True
        await self._send(message)

    async def fail(self, error: RequestError, scope: Scope, receive: Receive, path: str) -> None:
        if self._status is None:
            body = wire.encode(_error_body(path, error))
            response = Response(body, error.status, _ERROR_HEADERS.get(error.status), "application/json")
            await response(scope, receive, self.send)
        elif not self._ended and (exchange := self._entry.exchange):
            self._status, events = error.status, exchange.dialect.failure(exchange.answer, error)
            await self.send({"type": "http.response.body", "body": events})


def _error_body(path: str, error: RequestError) -> wire.Json:
    """The path decides the shape, since an error may come before any dialect has read the request."""
    for prefix, dialect in (("/v2/", Triton), ("/v1/messages/", Messages)):
        if f"{path}/".startswith(prefix):
            return dialect.error_body(error)
    return error_body(error)
