"""Middleware for every request: assigns its id, checks the API key, formats its errors and logs it."""

import hashlib
import logging
import time
from collections.abc import Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sameseed.core.errors import RequestError
from sameseed.frontend.body import wire
from sameseed.frontend.dialects import base, triton
from sameseed.frontend.service.service import as_request_error, new_request_id

logger = logging.getLogger(__name__)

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
        self._digests = {hashlib.sha256(key.encode()).digest() for key in api_keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        scope["sameseed.request_id"] = request_id = new_request_id()
        path, started = scope["path"].removeprefix(scope.get("root_path", "")), time.monotonic()
        response = _ResponseSender(send, request_id)
        try:
            if path not in HEALTH_PATHS:
                self._check_key(Headers(scope=scope))
            await self._app(scope, receive, response.send)
        except Exception as error:
            await response.fail(as_request_error(error, request_id), scope, receive, path)
        finally:
            if path not in HEALTH_PATHS:
                seconds, where = time.monotonic() - started, wire.excerpt(f"{scope['method']} {path}")
                logger.info("request %s %s: %d in %.3f s", request_id, where, response.outcome, seconds)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        if self._digests and not (scheme.lower() == "bearer" and digest in self._digests):
            message = "This server needs a valid API key, as the header 'Authorization: Bearer KEY'."
            raise RequestError(message, status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")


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
