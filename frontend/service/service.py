"""The request pipeline. HTTP and batch files enter it with a body, and `LLM` with a `Query`."""

import asyncio
import logging
import re
import secrets
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.core.fingerprint import derived
from sameseed.core.messages import PackedBias
from sameseed.frontend.bias import normalize
from sameseed.frontend.body import wire
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.dialects.base import Delivery, Dialect, error_body
from sameseed.frontend.dialects.chat import Chat
from sameseed.frontend.dialects.completions import Completions
from sameseed.frontend.dialects.messages import Messages
from sameseed.frontend.dialects.responses import Responses
from sameseed.frontend.dialects.sglang import SGLang
from sameseed.frontend.grammar.trial import CostlyGrammar, never_wait
from sameseed.frontend.planning.defaults import blaming_the_setting
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.plan import RequestPlan, make_plan
from sameseed.frontend.planning.query import Query
from sameseed.frontend.reply.answer import Answer
from sameseed.frontend.service.backend import Backend, Generation
from sameseed.frontend.service.exchange import Exchange, Notices
from sameseed.frontend.service.limits import Limits

logger = logging.getLogger(__name__)

T = TypeVar("T")
Reader = Callable[[Fields, ServedModel], T]

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/generate": SGLang,
}

_AZURE_PREFIX = re.compile(r"^/openai(/deployments/[^/]+)?")
_LARGE_BODY_BYTES = 1 << 20


def new_request_id() -> str:
    return secrets.token_hex(12)


def as_request_error(error: Exception, request_id: str) -> RequestError:
    """The error to send to the client. An unexpected exception is logged and becomes a 500."""
    if isinstance(error, RequestError):
        return error
    # An exception's message may quote the prompt, so only its type and traceback are logged.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("request %s raised %s\n%s", request_id, type(error).__name__, frames)
    message = f"The server failed. Its log has request {request_id}."
    return RequestError(message, status=HTTPStatus.INTERNAL_SERVER_ERROR)


def _dialect_of(url: str) -> type[Dialect]:
    """Files that were written for Azure leave out `/v1`, or have its own prefix and a query."""
    path = _AZURE_PREFIX.sub("", "/" + url.partition("?")[0].strip("/"))
    if dialect := DIALECTS.get(path) or DIALECTS.get(f"/v1{path}"):
        return dialect
    message = f"Unknown url {wire.excerpt(url)}. Use one of {', '.join(DIALECTS)}."
    raise RequestError(message, "url", HTTPStatus.NOT_FOUND)


def _read_batch_line(dialect: type[Dialect], fields: Fields, model: ServedModel) -> Dialect:
    fields.suggest("custom_id")  # a line may hold it beside the request's fields
    return dialect(fields, model)


class BufferedResponse(NamedTuple):
    status: int
    body: bytes
    request_id: str
    notices: Notices


class Service:
    def __init__(self, model: ServedModel, backend: Backend) -> None:
        self.model, self.settings, self.backend = model, model.settings, backend
        # Parsing and tokenizing stay off the event loop. Large bodies get their own threads, so that they
        # queue behind each other and not in front of small ones.
        self._threads = ThreadPoolExecutor(16, "sameseed-read")
        self._large_body_threads = ThreadPoolExecutor(2, "sameseed-read-large")
        # So do queries with a grammar, and among them those whose trial takes seconds.
        self._grammar_threads = ThreadPoolExecutor(32, "sameseed-read-grammar", never_wait)
        self._costly_grammar_thread = ThreadPoolExecutor(1, "sameseed-read-costly-grammar")
        if self.settings.request_defaults:
            self._try_request_defaults()

    async def answer(self, url: str, body: bytes) -> BufferedResponse:
        """The response to a POST of `body` to `url`, for batch files. `stream` in the body is dropped."""
        request_id = new_request_id()
        try:
            reader = partial(_read_batch_line, _dialect_of(url))
            self.check_body_size(len(body))
            async with self.exchange(reader, body, request_id, may_stream=False) as exchange:
                return BufferedResponse(
                    HTTPStatus.OK.value, await exchange.whole(), request_id, exchange.notices
                )
        except Exception as error:
            refusal = as_request_error(error, request_id)
            return BufferedResponse(refusal.status, wire.encode(error_body(refusal)), request_id, {})

    def check_body_size(self, size: int) -> None:
        if size > (limit := self.settings.max_body_bytes):
            raise RequestError(
                f"The body is larger than {limit} bytes.", status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE
            )

    async def read(self, reader: Reader[T], body: bytes) -> tuple[T, list[str]]:
        """Run `reader` on a body's fields. Also returns the unknown fields, under `unknown_fields: warn`."""

        def read() -> tuple[T, list[str]]:
            fields = Fields(body, self.settings, self.model.request_defaults.by_name)
            return reader(fields, self.model), fields.finish()

        return await self.in_thread(len(body), read)

    async def in_thread(self, body_size: int, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads_for(body_size), function, *arguments
        )

    @asynccontextmanager
    async def exchange(
        self, reader: Reader[Dialect], body: bytes, request_id: str, may_stream: bool = True
    ) -> AsyncIterator[Exchange]:
        """Parse a body, apply the server's limits to it, and `generate`."""
        dialect, unknown_fields = await self.read(reader, body)
        if not may_stream:
            dialect.delivery = replace(dialect.delivery, stream=False)
        query, delivery = dialect.query, dialect.delivery
        with dialect.fields.errors_in_client_spelling():
            limits = Limits(dialect, self.settings)
            async with self.generate(query, delivery, request_id, len(body), limits) as (answer, generation):
                yield Exchange(dialect, answer, generation, unknown_fields, limits)

    @asynccontextmanager
    async def generate(
        self,
        query: Query,
        delivery: Delivery,
        request_id: str,
        body_size: int = 0,
        limits: Limits | None = None,
    ) -> AsyncIterator[tuple[Answer, Generation]]:
        """Plan a query and have the backend admit it. Leaving the context cancels whatever is unfinished."""
        plan, answer = await self.plan(query, request_id, body_size, limits)
        generation = await self.backend.generate(
            plan.requests,
            request_id=request_id,
            stream=delivery.stream,
            interval=delivery.stream_interval,
            chat_opening=query.conversation.opening_digest() if query.conversation else None,
        )
        try:
            answer.fingerprint = derived(generation.fingerprint, query.adapter)
            yield answer, generation
        finally:
            await asyncio.shield(generation.aclose())  # a disconnect may cancel this task twice

    async def plan(
        self, query: Query, request_id: str, body_size: int = 0, limits: Limits | None = None
    ) -> tuple[RequestPlan, Answer]:
        """The query's engine requests, and the answer that will take their outputs."""
        raw_bias = bytes(query.options.logit_bias)
        bias = await self.backend.normalize_bias(raw_bias, self.model.vocabulary) if raw_bias else None
        threads = self._threads_for(body_size, query.may_have_grammar)
        loop = asyncio.get_running_loop()
        planning = partial(self._plan, query, bias, request_id, limits)
        try:
            return await loop.run_in_executor(threads, planning)
        except CostlyGrammar:
            return await loop.run_in_executor(self._costly_grammar_thread, planning)

    def close(self) -> None:
        for threads in (
            self._threads,
            self._large_body_threads,
            self._grammar_threads,
            self._costly_grammar_thread,
        ):
            threads.shutdown(wait=False, cancel_futures=True)

    def _threads_for(self, body_size: int, may_have_grammar: bool = False) -> ThreadPoolExecutor:
        if body_size > _LARGE_BODY_BYTES:
            return self._large_body_threads
        return self._grammar_threads if may_have_grammar else self._threads

    def _try_request_defaults(self) -> None:
        """Raise `SetupError` now for a default that this model would refuse in every request."""
        query = self.model.request_defaults.sample_query()
        with blaming_the_setting():
            raw_bias = bytes(query.options.logit_bias)
            bias = normalize(raw_bias, self.model.vocabulary.size) if raw_bias else None
            make_plan(query, bias, self.model, new_request_id())

    def _plan(
        self, query: Query, bias: PackedBias | None, request_id: str, limits: Limits | None
    ) -> tuple[RequestPlan, Answer]:
        query = self.model.request_defaults.complete(query)
        plan = make_plan(query, bias, self.model, request_id, limits.prompt_tokens if limits else None)
        answer = Answer(plan, self.model.vocabulary)
        if limits:
            limits.check_before_work(answer)
        return plan, answer
