"""The Starlette application."""

from typing import NoReturn

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.routing import Route

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.settings import Settings
from sameseed.frontend.body.wire import excerpt
from sameseed.frontend.dialects.openapi import describe
from sameseed.frontend.http.gate import Gate
from sameseed.frontend.http.routes import all_routes, constant
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.service.backend import Backend
from sameseed.frontend.service.service import Service


def build_web_app(settings: Settings, checkpoint: Checkpoint, backend: Backend) -> Starlette:
    """Loads the tokenizer. Raises `SetupError` for a setting that cannot work with this model."""
    table = all_routes(Service(ServedModel(settings, checkpoint), backend))
    routes = [
        # A model's name may hold slashes.
        Route(operation.path.replace("{name}", "{name:path}"), endpoint, methods=[operation.method])
        for operation, endpoint in table
    ]
    routes.append(Route("/openapi.json", constant(describe(operation for operation, _ in table))))
    return Starlette(
        routes=routes,
        middleware=[Middleware(Gate, api_keys=settings.api_key)],
        exception_handlers={HTTPException: _refuse_route},
    )


async def _refuse_route(request: Request, error: Exception) -> NoReturn:
    assert isinstance(error, HTTPException)
    where = excerpt(f"{request.method} {request.scope['path']}")
    raise RequestError(f"{error.detail}: {where}. /openapi.json lists the routes.", status=error.status_code)
