"""The route table. Each entry maps a path to a dialect, or to a function that needs no engine."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from sameseed.core.errors import RequestError
from sameseed.core.watermark import Detector
from sameseed.frontend.body import wire
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.dialects import messages, sglang, triton, utilities
from sameseed.frontend.dialects.base import Dialect
from sameseed.frontend.dialects.openapi import Operation
from sameseed.frontend.http.replying import GeneratedResponse, json_response, read_body
from sameseed.frontend.service.service import DIALECTS, Reader, Service

Endpoint = Callable[[Request], Awaitable[Response]]
Routes = list[tuple[Operation, Endpoint]]

_SUMMARIES = {
    "/v1/chat/completions": "OpenAI's chat completions",
    "/v1/completions": "OpenAI's text completions",
    "/v1/responses": "OpenAI's Responses API, without state",
    "/v1/messages": "Anthropic's Messages API",
    "/generate": "SGLang's generation",
}
_PROBE = b'{"input_ids": [0], "max_new_tokens": 1}'
_PROBE_SECONDS = 20.0  # as in SGLang


def all_routes(service: Service) -> Routes:
    generating: Routes = [
        (Operation.generating(path, _SUMMARIES[path], dialect), partial(_generate, service, dialect))
        for path, dialect in DIALECTS.items()
    ]
    return (
        generating
        + _health_routes(service)
        + _model_routes(service)
        + _text_routes(service)
        + _sglang_routes(service)
        + _triton_routes(service)
    )


def constant(value: Any) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return json_response(value)

    return endpoint


def _health_routes(service: Service) -> Routes:
    live, ready = constant({"status": "ok"}), partial(_ready, service)
    return [
        (Operation("GET", "/health", "Whether the server is running"), live),
        (Operation("GET", "/ready", "Whether a request would be served"), ready),
        (Operation("GET", "/v2/health/live", "Triton's name for /health"), live),
        (Operation("GET", "/v2/health/ready", "Triton's name for /ready"), ready),
    ]


def _model_routes(service: Service) -> Routes:
    model = service.model

    async def card(request: Request) -> Response:
        if not (name := request.path_params.get("name")):  # the list, perhaps with a slash at its path's end
            return json_response(utilities.model_list(model))
        return json_response(utilities.model_card(model.resolve_name(name), model))

    return [
        (Operation("GET", "/v1/models", "The served model under each name, and its adapters"), card),
        (Operation("GET", "/v1/models/{name}", "One of them"), card),
        (
            Operation("GET", "/tokenizer_info", "Special tokens and template"),
            constant(utilities.tokenizer_info(model)),
        ),
    ]


def _text_routes(service: Service) -> Routes:
    readers: list[tuple[Operation, Reader[Any]]] = [
        (
            Operation("POST", "/tokenize", "Text to ids", (utilities.TokenizeBody, Conversation)),
            utilities.tokenize,
        ),
        (Operation("POST", "/detokenize", "Ids to text", (utilities.DetokenizeBody,)), utilities.detokenize),
        (
            Operation.generating("/v1/messages/count_tokens", "The tokens in a prompt", messages.Messages),
            messages.count_tokens,
        ),
    ]
    if service.settings.watermark_detect_route:
        operation = Operation(
            "POST", "/v1/watermark/detect", "Score a text's watermark", (utilities.DetectBody,)
        )
        readers.append((operation, partial(utilities.detect, detector=Detector(service.settings))))
    return [(operation, partial(_compute, service, reader)) for operation, reader in readers]


def _sglang_routes(service: Service) -> Routes:
    model, server = constant(sglang.model_info(service.model)), constant(sglang.server_info(service.model))
    probe = partial(_generates, service, asyncio.Lock())
    return [
        (Operation("GET", "/model_info", "SGLang's description of the model"), model),
        (Operation("GET", "/get_model_info", "Its older name"), model),
        (Operation("GET", "/server_info", "SGLang's description of the server"), server),
        (Operation("GET", "/get_server_info", "Its older name"), server),
        (Operation("GET", "/health_generate", "Whether the server generates a token"), probe),
    ]


def _triton_routes(service: Service) -> Routes:
    def name_in(request: Request) -> str:
        return triton.resolve_model(request.path_params["name"], service.model)

    async def generate(request: Request, stream: bool) -> Response:
        return await _generate(service, partial(triton.Triton, name=name_in(request), stream=stream), request)

    async def ready(request: Request) -> Response:
        name_in(request)
        return await _ready(service, request)

    async def metadata(request: Request) -> Response:
        return json_response(triton.model_metadata(name_in(request)))

    model = "/v2/models/{name}"
    return [
        (Operation("GET", "/v2", "Triton's server metadata"), constant(triton.server_metadata())),
        (
            Operation.generating(f"{model}/generate", "Triton's generation", triton.Triton),
            partial(generate, stream=False),
        ),
        (
            Operation.generating(f"{model}/generate_stream", "The same, streamed", triton.Triton),
            partial(generate, stream=True),
        ),
        (Operation("GET", f"{model}/ready", "Triton's model readiness"), ready),
        (Operation("GET", model, "Triton's model metadata"), metadata),
    ]


async def _generate(service: Service, dialect: Reader[Dialect], request: Request) -> Response:
    return GeneratedResponse(service, dialect, await read_body(request, service))


async def _compute(service: Service, reader: Reader[Any], request: Request) -> Response:
    body = await read_body(request, service)
    result, unknown_fields = await service.read(reader, body)
    encoded = await service.in_thread(len(body), wire.encode, result)
    return json_response(encoded, {"unknown_fields": unknown_fields})


async def _generates(service: Service, probing: asyncio.Lock, request: Request) -> Response:
    """It needs no key, so probes take turns. A server that is only too busy for one is healthy."""
    status: int = HTTPStatus.TOO_MANY_REQUESTS
    with suppress(TimeoutError):
        async with asyncio.timeout(_PROBE_SECONDS), probing:
            status = (await service.answer("/generate", _PROBE)).status
    is_busy = status == HTTPStatus.TOO_MANY_REQUESTS
    is_healthy = await service.backend.ready() if is_busy else status == HTTPStatus.OK
    return Response(status_code=HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)


async def _ready(service: Service, request: Request) -> Response:
    if not await service.backend.ready():
        message = "A request would not be served: the server is stopping, or has no engine for it."
        raise RequestError(message, status=HTTPStatus.SERVICE_UNAVAILABLE)
    return json_response({"status": "ok"})
