"""Writes an admitted request's outputs as a JSON body or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus

from sameseed.core.errors import RequestError
from sameseed.core.messages import Output
from sameseed.frontend.body import wire
from sameseed.frontend.dialects.base import Dialect
from sameseed.frontend.reply.answer import Answer
from sameseed.frontend.service.backend import Generation

_LOGPROB_BYTES = 24  # a lower bound on one logprob in JSON, to refuse a huge reply before it is complete


@dataclass(frozen=True)
class Exchange:
    """One admitted request and its response. Call either `whole` or `events`, once."""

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
        """Yield one write for each batch of outputs, since each message through Serve's proxy costs CPU."""
        size = 0
        async for outputs in self.generation:
            if any(output.prompt_logprobs for output in outputs):
                data = await asyncio.to_thread(self._write, outputs)
            else:
                data = self._write(outputs)
            # Serve's proxy buffers whatever a client does not read, so only this check bounds its memory.
            self._check_size(size := size + len(data))
            if data:
                yield data
        self._check_done()

    def _write(self, outputs: list[Output]) -> bytes:
        dialect, answer = self.dialect, self.answer
        chunks = [dialect.chunk(answer, choice, segment) for choice, segment in answer.push(outputs)]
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


def _count_logprobs(output: Output) -> int:
    return sum(1 + len(logprob.top) for logprob in (*output.logprobs, *output.prompt_logprobs))
