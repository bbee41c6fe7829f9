"""Middleware for every request: assigns its id, checks the API key, formats its errors and logs it."""

import hashlib
from collections.abc import Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sameseed.core.errors import RequestError
from sameseed.frontend.body import wire
from sameseed.frontend.dialects import base, triton
from sameseed.frontend.http.request_log import LogEntry
from sameseed.frontend.service.service import as_request_error

HEALTH_PATHS = ("/health", "/ready", "/v2/health/live", "/v2/health/ready")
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
        response = _ResponseSender(send, entry.request_id)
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
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        if self._positions and not (scheme.lower() == "bearer" and digest in self._positions):
            message = "This server needs a valid API key, as the header 'Authorization: Bearer KEY'."
            raise RequestError(message, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
        return self._positions.get(digest)


class _ResponseSender:
    """Wraps ASGI's `send`. An error is a status if none has been sent yet, and else a stream's last event."""

    def __init__(self, send: Send, request_id: str) -> None:
        self._send, self._request_id = send, request_id
        self._status: int | None = None
        self._ended = False

    @property
    def outcome(self) -> int:
        return self._status if self._status and self._ended else _CLIENT_LEFT

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            message["headers"] = [*message["headers"], (REQUEST_ID_HEADER, self._request_id.encode())]
        elif not message.get("more_body"):
            self._ended = True
        await self._send(message)

    async def fail(self, error: RequestError, scope: Scope, receive: Receive, path: str) -> None:
        body = (triton if path.split("/")[1:2] == ["v2"] else base).error_body(error)
        if self._status is None:
            response = Response(
                wire.encode(body), error.status, _ERROR_HEADERS.get(error.status), "application/json"
            )
            await response(scope, receive, self.send)
        elif not self._ended:
            self._status = error.status
            await self.send({"type": "http.response.body", "body": wire.event(body)})
