"""One call: it runs on the host's event loop, while the caller's thread waits for its replies."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, aclosing, nullcontext
from queue import SimpleQueue

from sameseed.core.fingerprint import derived
from sameseed.core.messages import Output
from sameseed.frontend.reply.answer import Answer
from sameseed.frontend.service.backend import Generation
from sameseed.frontend.service.service import Service, new_request_id
from sameseed.llm.adapters import Adapters
from sameseed.llm.keywords import Part
from sameseed.llm.reply import Reply, reply_of

CLOSED = "This LLM has been closed."
_TOKENS_BETWEEN_REPORTS = 32  # of an unstreamed reply, whose progress may be shown


class Call:
    """It never waits for its reader, so a stream that is not being read holds up no update of the weights."""

    def __init__(self, parts: list[Part], streamed: bool) -> None:
        self._parts, self._streamed = parts, streamed
        self.size = sum(len(part.prompts) * part.options.n for part in parts)  # in replies
        self.finished = self.tokens = 0
        self.future: Future[None] = Future()  # that of `run`, once it has been started
        self._answers: list[Answer] = []
        self._answer_of: dict[str, Answer] = {}  # by request id
        self._pieces: SimpleQueue[Reply | None] = SimpleQueue()

    @property
    def unenforced_keywords(self) -> list[str]:
        return sorted({keyword for answer in self._answers for keyword in answer.unenforced_keywords})

    async def run(self, service: Service, adapters: Adapters) -> None:
        with self._parts[0].naming_errors() if len(self._parts) == 1 else nullcontext():
            async with aclosing(await self._admit(service, adapters)) as generation:
                async for outputs in generation:
                    for output in outputs:
                        self._take(output)

    def replies(self) -> list[Reply]:
        result_of(self.future)
        return [
            reply_of(choice, choice.whole(), answer.fingerprint)
            for answer in self._answers
            for choice in answer.choices
        ]

    def pieces(self) -> Iterator[Reply]:
        pieces = self._pieces
        self.future.add_done_callback(lambda _: pieces.put(None))
        yield from iter(pieces.get, None)
        result_of(self.future)

    def close(self) -> None:
        self.future.cancel()

    async def _admit(self, service: Service, adapters: Adapters) -> Generation:
        """All parts enter the engine together: none runs if one is wrong, and all have the same weights."""
        with ExitStack() as held:
            digests: dict[str | None, str | None] = {}  # by name
            for part in self._parts:
                with part.naming_errors() if len(self._parts) > 1 else nullcontext():
                    if (name := part.name.model) not in digests:
                        digests[name] = held.enter_context(adapters.holding(name))
                    _, answer = await service.plan(part.query(digests[name]), new_request_id())
                self._answers.append(answer)
                self._answer_of |= {choice.request.id: answer for choice in answer.choices}
            generation = await service.backend.generate(
                [choice.request for answer in self._answers for choice in answer.choices],
                request_id=new_request_id(),
                stream=True,
                interval=1 if self._streamed else _TOKENS_BETWEEN_REPORTS,
            )
        for answer in self._answers:
            answer.fingerprint = derived(generation.fingerprint, answer.choices[0].request.adapter)
        return generation

    def _take(self, output: Output) -> None:
        answer = self._answer_of[output.id]
        self.tokens += len(output.tokens)
        self.finished += output.last
        for choice, segment in answer.push([output]):
            if self._streamed:
                self._pieces.put(reply_of(choice, segment, answer.fingerprint))


def result_of(future: Future[None]) -> None:
    """Only `close` cancels what a caller still waits for."""
    try:
        future.result()
    except CancelledError:
        raise RuntimeError(CLOSED) from None
