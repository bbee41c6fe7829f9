"""Middleware for every request: assigns its id, checks the API key, formats its errors and logs it."""

import hashlib
from collections.abc import Collection, Sequence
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
    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], admin_keys: Sequence[str], admin_paths: Collection[str]
    ) -> None:
        self._app, self._admin_paths = app, admin_paths
        self._api_keys, self._admin_keys = _Keys(api_keys, "API key"), _Keys(admin_keys, "admin_key")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, headers = path_of(scope), Headers(scope=scope)
        scope["sameseed.log_entry"] = entry = LogEntry(f"{scope['method']} {path}", headers)
        response = _ResponseSender(send, entry)
        try:
            if path not in HEALTH_PATHS:
                entry.api_key = self._check_key(path, headers)
            await self._app(scope, receive, response.send)
        except Exception as error:
            refusal = as_request_error(error, entry.request_id)
            entry.error_code = refusal.code
            await response.fail(refusal, scope, receive, path)
        finally:
            if path not in HEALTH_PATHS:
                entry.write(response.outcome)

    def _check_key(self, path: str, headers: Headers) -> int | None:
        """The position of the request's API key, if it needs one."""
        if (
            path.rstrip("\n") in self._admin_paths
        ):  # some versions of Starlette route it without a last newline
            if self._admin_keys.check(headers):
                return None
            # Else any site could have a browser call a server on loopback. An image's GET has no origin.
            if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
                message = "A web page may call the admin routes only with an admin_key."
                raise RequestError(message, status=HTTPStatus.FORBIDDEN)
        return self._api_keys.check(headers)


def path_of(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


class _Keys:
    def __init__(self, keys: Sequence[str], kind: str) -> None:
        self._kind = kind
        # Keys are compared as hashes, so that the time taken reveals nothing about them.
        self._positions = {hashlib.sha256(key.encode()).digest(): at for at, key in enumerate(keys, 1)}

    def check(self, headers: Headers) -> int | None:
        """The position of the request's key, or None if there are no keys."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if position := self._positions.get(hashlib.sha256(key.strip().encode("latin-1")).digest()):
                return position
        if self._positions:
            ways = "'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            message = f"This server needs a valid {self._kind}, as {ways}."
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
