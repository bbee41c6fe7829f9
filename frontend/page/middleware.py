"""Serves the page's files. They need no key, since they hold nothing of the server's and must ask for one."""

from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The browser then loads nothing from elsewhere, and refuses to parse any string as HTML.
    "content-security-policy": "default-src 'self'; base-uri 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",  # after an upgrade, old and new files must not mix
}


class Page:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._index = (_FOLDER / "index.html").read_bytes()
        self._assets = {
            f"/page/{file.name}": (file.read_bytes(), media_type)
            for suffix, media_type in _MEDIA_TYPES.items()
            for file in _FOLDER.glob(f"*{suffix}")
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._response(scope) or self._app)(scope, receive, send)

    def _response(self, scope: Scope) -> Response | None:
        if scope.get("method") not in ("GET", "HEAD"):
            return None
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in self._assets:
            content, media_type = self._assets[path]
            return Response(content, headers=_HEADERS, media_type=media_type)
        # Only a browser gets the page. To a program, `/` is an unknown route.
        if path not in ("", "/") or "text/html" not in Headers(scope=scope).get("accept", ""):
            return None
        if not path:  # under a route prefix, the page's relative links need the final slash
            return RedirectResponse(f"{scope['path']}/")
        return Response(self._index, headers=_HEADERS, media_type="text/html")
