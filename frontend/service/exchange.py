"""Writes an admitted request's outputs as a JSON body or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from sameseed.core.errors import RequestError
from sameseed.core.messages import Output
from sameseed.frontend.body import wire
from sameseed.frontend.dialects.base import Dialect
from sameseed.frontend.reply.answer import Answer
from sameseed.frontend.service.backend import Generation
from sameseed.frontend.service.limits import Limits

# What was ignored in a request that was served all the same: for each kind, the names.
Notices = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Exchange:
    """One admitted request and its response. Call either `whole` or `events`, once."""

    dialect: Dialect
    answer: Answer
    generation: Generation
    unknown_fields: list[str]
    limits: Limits

    @property
    def notices(self) -> Notices:
        kinds = {
            "unknown_fields": self.unknown_fields,
            "unenforced_keywords": self.answer.unenforced_keywords,
        }
        return {kind: names for kind, names in kinds.items() if names}

    async def whole(self) -> bytes:
        async for outputs in self.generation:
            self.answer.absorb(outputs)
            self.limits.count_kept(outputs)
        self._check_done()
        body = await asyncio.to_thread(lambda: wire.encode(self.dialect.whole(self.answer)))
        self.limits.count_written(body)
        for choice in self.answer.choices:
            choice.forget()  # sending the body takes memory too
        return body

    async def events(self) -> AsyncIterator[bytes]:
        """Yield one write for each batch of outputs, since each message through Serve's proxy costs CPU."""
        async for outputs in self.generation:
            if self.dialect.needs_whole_reply:
                self.limits.count_kept(outputs)
            if any(output.prompt_logprobs for output in outputs):
                data, failure = await asyncio.to_thread(self._write, outputs)
            else:
                data, failure = self._write(outputs)
            # Serve's proxy buffers whatever a client does not read, so only this check bounds its memory.
            self.limits.count_written(data)
            if data:
                yield data
            if failure:
                raise failure
        self._check_done()

    def _write(self, outputs: list[Output]) -> tuple[bytes, RequestError | None]:
        """The events of these outputs, up to the failure if one of them reports any."""
        dialect, answer = self.dialect, self.answer
        chunks = []
        try:
            for choice, segment in answer.push(outputs):
                chunks.append(dialect.chunk(answer, choice, segment))
                if not dialect.needs_whole_reply:
                    choice.forget()
        except RequestError as failure:
            return b"".join(chunks), failure
        return b"".join([*chunks, dialect.closing(answer)] if answer.done else chunks), None

    def _check_done(self) -> None:
        if not self.answer.done:
            raise RequestError(
                "The engine stopped before the reply's end.", status=HTTPStatus.SERVICE_UNAVAILABLE
            )
