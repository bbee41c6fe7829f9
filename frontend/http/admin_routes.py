"""The routes that change a running server, in vLLM's and SGLang's shapes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sameseed.core.errors import RequestError
from sameseed.frontend.admin.control import Control
from sameseed.frontend.admin.folders import Folders
from sameseed.frontend.admin.state import PauseMode, Weights
from sameseed.frontend.body import wire
from sameseed.frontend.dialects import sglang
from sameseed.frontend.dialects.openapi import Operation
from sameseed.frontend.http.gate import HEALTH_PATHS, path_of
from sameseed.frontend.http.replying import json_response, read_body
from sameseed.frontend.http.routes import Endpoint, Routes, constant
from sameseed.frontend.service.service import Service

Body = TypeVar("Body", bound=Struct)
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Folder = Annotated[str, Meta(min_length=1, max_length=4096)]

_IDLE_POLL_SECONDS = 0.2


class LoadAdapter(Struct, frozen=True):
    lora_name: Name
    lora_path: Folder
    load_inplace: bool = False


class UnloadAdapter(Struct, frozen=True):
    lora_name: Name


class UpdateWeights(Struct, frozen=True):
    model_path: Folder
    load_format: Literal["auto", "safetensors"] = "auto"
    weight_version: Name | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True  # pages of other weights are never kept, so false changes nothing


class _Parameters(Struct, frozen=True, forbid_unknown_fields=True):
    """Those of a query string."""


class _Pause(_Parameters, frozen=True):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class _Reset(_Parameters, frozen=True):
    reset_running_requests: bool = False  # they are always recomputed, which changes no reply


class _Flush(_Parameters, frozen=True):
    timeout: Annotated[float, Meta(ge=0, le=3600)] = 0


class _Info(_Parameters, frozen=True):
    config_format: Literal["json"] = "json"


class AdminRoutes:
    def __init__(self, service: Service, control: Control) -> None:
        self._service, self._model, self._control = service, service.model, control
        self._folders = Folders(service.settings)

    def guarded(self) -> Routes:
        """The routes that need `admin_key`."""
        load = Operation("POST", "/v1/load_lora_adapter", "Load an adapter", (LoadAdapter,))
        unload = Operation("POST", "/v1/unload_lora_adapter", "Unload an adapter", (UnloadAdapter,))
        update = Operation("POST", "/update_weights_from_disk", "Replace the weights", (UpdateWeights,))
        flush = "Empty the prefix cache of an idle server"
        routes = [
            (load, self._load),
            (unload, self._unload),
            (update, self._update_weights),
            (Operation("POST", "/pause", "Stop generating"), self._pause),
            (Operation("POST", "/resume", "Go on generating"), self._resume),
            (Operation("POST", "/reset_prefix_cache", "Empty the prefix cache"), self._reset),
            (Operation("GET", "/flush_cache", flush), self._flush),
            (Operation("POST", "/flush_cache", flush), self._flush),
            (Operation("GET", "/server_info", "SGLang's and vLLM's description of the server"), self._info),
        ]
        return [(operation, self._run_to_its_end(handler)) for operation, handler in routes]

    def unguarded(self) -> Routes:
        return [
            (Operation("GET", "/version", "sameseed's version"), constant({"version": version("sameseed")})),
            (Operation("GET", "/model_info", "SGLang's description of the model"), self._model_info),
            (Operation("GET", "/get_model_info", "Its older name"), self._model_info),
            (Operation("GET", "/get_server_info", "SGLang's description of the server"), self._sglang_info),
        ]

    def with_latest_adapters(self, app: ASGIApp) -> ASGIApp:
        """Middleware. Each request looks the state up, so no ingress can have missed a change."""

        async def refreshed(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http" and path_of(scope) not in HEALTH_PATHS:
                self._model.adapters = (await self._control.state()).digests
            await app(scope, receive, send)

        return refreshed

    async def _load(self, request: Request, body: bytes) -> Response:
        given = await self._read(LoadAdapter, body)
        name = self._adapter_name(given.lora_name)
        (await self._control.state()).check_free(name, in_place=given.load_inplace)  # before a long read
        adapter = await asyncio.to_thread(self._folders.read_adapter, given.lora_path)
        await self._control.load_adapter(name, adapter, in_place=given.load_inplace)
        return PlainTextResponse(f"The adapter {wire.excerpt(name)} is loaded.")

    async def _unload(self, request: Request, body: bytes) -> Response:
        name = self._adapter_name((await self._read(UnloadAdapter, body)).lora_name)
        await self._control.unload_adapter(name)
        return PlainTextResponse(f"The adapter {wire.excerpt(name)} is unloaded.")

    async def _update_weights(self, request: Request, body: bytes) -> Response:
        try:
            given, state = await self._read(UpdateWeights, body), await self._control.state()
            copy = await asyncio.to_thread(self._folders.copy_model, given.model_path, state.launch)
            weights = Weights(str(copy), given.model_path, given.abort_all_requests)
            waited = await self._control.update_weights(weights, given.weight_version)
        except RequestError as error:
            response = json_response({"success": False, "message": error.message, "num_paused_requests": 0})
            response.status_code = error.status
            return response
        message = "Every replica has the new weights."
        return json_response({"success": True, "message": message, "num_paused_requests": waited})

    async def _pause(self, request: Request, body: bytes) -> Response:
        given = _parameters(_Pause, request, body)
        await self._control.pause(given.mode)
        if given.clear_cache:
            await self._control.clear_cache()
        return json_response({"status": "paused"})

    async def _resume(self, request: Request, body: bytes) -> Response:
        _parameters(_Parameters, request, body)
        await self._control.pause(None)
        return json_response({"status": "resumed"})

    async def _reset(self, request: Request, body: bytes) -> Response:
        _parameters(_Reset, request, body)
        await self._control.clear_cache()
        return json_response({"success": True})

    async def _flush(self, request: Request, body: bytes) -> Response:
        deadline = time.monotonic() + _parameters(_Flush, request, body).timeout
        while count := await self._control.open_requests():
            if time.monotonic() >= deadline:
                message = f"The cache is not flushed, since the server is not idle. Open requests: {count}."
                return PlainTextResponse(message, 400)
            await asyncio.sleep(_IDLE_POLL_SECONDS)
        await self._control.clear_cache()
        return PlainTextResponse("Cache flushed.")

    async def _info(self, request: Request, body: bytes) -> Response:
        """Each value is picked by name, so that no secret can come along."""
        _parameters(_Info, request, body)
        model, settings = self._model, self._model.settings
        dtype, state = await self._control.dtype(), await self._control.state()
        config = {
            "model_config": {
                "model": model.root,
                "dtype": dtype,
                "max_model_len": model.context_length,
                "logprobs_mode": settings.logprobs_mode,
            },
            "lora_config": {"max_lora_rank": settings.max_adapter_rank, "max_loras": settings.max_adapters},
            # Trainers ask for data_parallel_size to learn whether one call reaches every replica. It does.
            "parallel_config": {
                "data_parallel_size": 1,
                "tensor_parallel_size": settings.tensor_parallel_size,
            },
        }
        flat = sglang.server_info(model) | await self._weights_info()
        return json_response(flat | {"paused": state.pause, "vllm_config": config})

    async def _sglang_info(self, request: Request) -> Response:
        return json_response(sglang.server_info(self._model) | await self._weights_info())

    async def _model_info(self, request: Request) -> Response:
        return json_response(sglang.model_info(self._model) | await self._weights_info())

    async def _weights_info(self) -> wire.Json:
        state = await self._control.state()
        path = state.weights.source if state.weights else self._model.root
        return {"model_path": path, "weight_version": state.weight_version}

    async def _read(self, body_type: type[Body], body: bytes) -> Body:
        """Unknown fields are refused under any settings: nobody reads a warning before the change is made."""
        read, unknown = await self._service.read(lambda fields, _: fields.take(body_type), body)
        if unknown:
            raise RequestError(f"Unknown field {wire.excerpt(unknown[0])}.")
        return read

    def _adapter_name(self, name: str) -> str:
        if name in self._model.names:
            raise RequestError(f"lora_name {wire.excerpt(name)} is the served model's name.", "lora_name")
        return name

    def _run_to_its_end(self, handler: Callable[[Request, bytes], Awaitable[Response]]) -> Endpoint:
        """A client that leaves must not leave half a change behind."""

        async def endpoint(request: Request) -> Response:
            return await asyncio.shield(handler(request, await read_body(request, self._service)))

        return endpoint


def _parameters(kind: type[Body], request: Request, body: bytes) -> Body:
    if body.strip() and (fields := wire.split_object(body)):
        raise RequestError(f"This route takes no body. Give {wire.excerpt(min(fields))} in the query string.")
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"The query string: {str(error)[:200]}.") from None
