"""From a body's bytes to a reply's bytes. HTTP and batch files both come through here."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

from msgspec.structs import replace

from sameseed.deployments.web.backend import Backend, Generation
from sameseed.protocol import wire
from sameseed.protocol.answer import Answer
from sameseed.protocol.checkpoint import Checkpoint
from sameseed.protocol.dialects.base import Dialect, error_body
from sameseed.protocol.dialects.chat import Chat
from sameseed.protocol.dialects.completions import Completions
from sameseed.protocol.dialects.responses import Responses
from sameseed.protocol.dialects.sglang import SGLang
from sameseed.protocol.errors import RequestError
from sameseed.protocol.fields import Fields
from sameseed.protocol.messages import Output, PackedBias
from sameseed.protocol.model import ServedModel
from sameseed.protocol.plan import Plan, make_plan
from sameseed.protocol.settings import Settings

T = TypeVar("T")
Reader = Callable[[Fields, ServedModel], T]

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/generate": SGLang,
}

_BULKY_BYTES = 1 << 20
_LOGPROB_BYTES = 24  # no dialect writes one in fewer


def new_request_id() -> str:
    return secrets.token_hex(12)


@dataclass(frozen=True)
class Exchange:
    """An admitted request. Read its reply once, whole or as events."""

    dialect: Dialect
    answer: Answer
    generation: Generation
    unknown_fields: list[str]
    max_bytes: int

    async def whole(self) -> bytes:
        logprobs = 0
        async for outputs in self.generation:
            self.answer.absorb(outputs)
            logprobs += sum(map(_count_logprobs, outputs))
            self._check_size(logprobs * _LOGPROB_BYTES)
        self._check_done()
        body = await asyncio.to_thread(lambda: wire.encode(self.dialect.whole(self.answer)))
        self._check_size(len(body))
        return body

    async def events(self) -> AsyncIterator[bytes]:
        """One item for each batch of outputs, since each message through Serve is costly."""
        size = 0
        async for outputs in self.generation:
            if any(output.prompt_logprobs for output in outputs):
                data = await asyncio.to_thread(self._write, outputs)
            else:
                data = self._write(outputs)
            # The proxy buffers all that a client does not read, so only this bounds its memory.
            self._check_size(size := size + len(data))
            if data:
                yield data
        self._check_done()

    def _write(self, outputs: list[Output]) -> bytes:
        dialect, answer = self.dialect, self.answer
        chunks = [dialect.chunk(answer, choice, piece) for choice, piece in answer.push(outputs)]
        return b"".join([*chunks, dialect.closing(answer)] if answer.done else chunks)

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            message = f"The reply is larger than {self.max_bytes} bytes. Ask for fewer tokens or logprobs."
            raise RequestError(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE, code="reply_too_large")

    def _check_done(self) -> None:
        if not self.answer.done:
            raise RequestError(
                "The engine stopped before the reply's end.", status=HTTPStatus.SERVICE_UNAVAILABLE
            )


class Service:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, backend: Backend) -> None:
        self.settings, self.backend = settings, backend
        self.model = ServedModel(settings, checkpoint)
        # Slow work stays off the event loop, and bulky bodies wait for each other rather than delay the rest.
        self._usual = ThreadPoolExecutor(16, "sameseed-read")
        self._bulky = ThreadPoolExecutor(2, "sameseed-read-bulky")

    async def answer(self, url: str, body: bytes) -> tuple[int, bytes]:
        """The status and JSON that posting `body` to `url` gives, unstreamed whatever the body says."""
        try:
            if url not in DIALECTS:
                message = f"Unknown url {wire.excerpt(url)}. Use one of {', '.join(DIALECTS)}."
                raise RequestError(message, "url", HTTPStatus.NOT_FOUND)
            self.check_body_size(len(body))
            async with self.exchange(DIALECTS[url], body, new_request_id(), may_stream=False) as exchange:
                return HTTPStatus.OK.value, await exchange.whole()
        except RequestError as error:
            return error.status, wire.encode(error_body(error))

    def check_body_size(self, size: int) -> None:
        if size > (limit := self.settings.max_body_bytes):
            raise RequestError(
                f"The body is larger than {limit} bytes.", status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE
            )

    async def read(self, reader: Reader[T], body: bytes) -> tuple[T, list[str]]:
        """What `reader` makes of a body, and the unknown fields that the server lets pass."""

        def read() -> tuple[T, list[str]]:
            fields = Fields(body, self.settings)
            return reader(fields, self.model), fields.finish()

        return await self.in_thread(body, read)

    async def in_thread(self, body: bytes, function: Callable[..., T], *arguments: Any) -> T:
        threads = self._bulky if len(body) > _BULKY_BYTES else self._usual
        return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    @asynccontextmanager
    async def exchange(
        self, reader: Reader[Dialect], body: bytes, request_id: str, may_stream: bool = True
    ) -> AsyncIterator[Exchange]:
        """Check a body and have it admitted. Leaving the context cancels whatever is unfinished."""
        dialect, unknown_fields = await self.read(reader, body)
        if not may_stream:
            dialect.delivery = replace(dialect.delivery, stream=False)
        options, delivery = dialect.query.options, dialect.delivery
        if (count := len(dialect.query.prompts) * options.n) > (limit := self.settings.max_sequences):
            message = f"The request asks for {count} sequences; the limit is {limit}."
            raise RequestError(message, dialect.query.prompt_field)
        bias = None
        if options.logit_bias:
            bias = await self.backend.normalize_bias(bytes(options.logit_bias), self.model.vocabulary)
        plan, answer = await self.in_thread(body, self._plan, dialect, bias, request_id)
        generation = await self.backend.generate(
            plan.requests, request_id=request_id, stream=delivery.stream, interval=delivery.stream_interval
        )
        try:
            answer.fingerprint = generation.fingerprint
            yield Exchange(dialect, answer, generation, unknown_fields, self.settings.max_reply_bytes)
        finally:
            await asyncio.shield(generation.aclose())  # a leaving client may cancel this task twice

    def _plan(self, dialect: Dialect, bias: PackedBias | None, request_id: str) -> tuple[Plan, Answer]:
        plan = make_plan(dialect.query, bias, self.model, request_id)
        return plan, Answer(request_id, plan, self.model.vocabulary)


def _count_logprobs(output: Output) -> int:
    return sum(1 + len(logprob.top) for logprob in (*output.logprobs, *output.prompt_logprobs))
