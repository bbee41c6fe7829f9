"""The Starlette application."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.routing import Route

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.settings import Settings
from sameseed.frontend.admin.control import Control
from sameseed.frontend.body.wire import excerpt
from sameseed.frontend.dialects.openapi import describe
from sameseed.frontend.http.admin_routes import AdminRoutes
from sameseed.frontend.http.gate import Gate
from sameseed.frontend.http.routes import Routes, all_routes, constant
from sameseed.frontend.page import Page
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.service.backend import Backend
from sameseed.frontend.service.service import Service


def build_web_app(
    settings: Settings,
    checkpoint: Checkpoint,
    backend: Backend,
    adapters: Mapping[str, str] = {},
    control: Control | None = None,
) -> Starlette:
    """Loads the tokenizer. Raises `SetupError` for a setting that cannot work with this model.

    `adapters` has their digests by name. With a `control`, the admin routes are served too.
    """
    service = Service(ServedModel(settings, checkpoint, adapters), backend)
    table, admin = all_routes(service), AdminRoutes(service, control) if control else None
    guarded = admin.guarded() if admin else []
    if admin:
        table = _replacing(table, guarded + admin.unguarded())
    routes = [
        # A model's name may hold slashes.
        Route(operation.path.replace("{name}", "{name:path}"), endpoint, methods=[operation.method])
        for operation, endpoint in table
    ]
    routes.append(Route("/openapi.json", constant(describe(operation for operation, _ in table))))
    # CORS comes before the gate: a preflight carries no key, and a page must be able to read a refusal.
    middleware = [
        *_cors(settings.cors_origins),
        Middleware(Page),
        Middleware(Gate, settings.api_key, settings.admin_key, {operation.path for operation, _ in guarded}),
        *([Middleware(admin.with_latest_adapters)] if admin else []),
    ]
    return Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _refuse_route})


def _replacing(table: Routes, routes: Routes) -> Routes:
    paths = {operation.path for operation, _ in routes}
    return [(operation, endpoint) for operation, endpoint in table if operation.path not in paths] + routes


def _cors(origins: Sequence[str]) -> list[Middleware]:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],  # the OpenAI and Anthropic clients each send many of their own
        expose_headers=["*"],
        allow_private_network=True,  # a public site that calls a server on the user's machine
    )
    return [cors] if origins else []


async def _refuse_route(request: Request, error: Exception) -> NoReturn:
    assert isinstance(error, HTTPException)
    where = excerpt(f"{request.method} {request.scope['path']}")
    raise RequestError(f"{error.detail}: {where}. /openapi.json lists the routes.", status=error.status_code)
