"""The Python API: the engine in this process, without Ray."""

import itertools
import json
import os
import threading
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from sameseed.protocol import bias
from sameseed.protocol.answer import Answer, Choice
from sameseed.protocol.chat.calls import ToolCall
from sameseed.protocol.chat.conversation import Conversation
from sameseed.protocol.checkpoint import open_checkpoint
from sameseed.protocol.configuration import make_settings
from sameseed.protocol.dialects.base import as_prompts
from sameseed.protocol.dialects.chat import ChatLogprobs
from sameseed.protocol.dialects.completions import Prompts
from sameseed.protocol.errors import RequestError
from sameseed.protocol.fields import Fields
from sameseed.protocol.messages import Logprob, Request
from sameseed.protocol.model import ServedModel
from sameseed.protocol.plan import make_plan
from sameseed.protocol.query import ALIASES, Options, Query
from sameseed.protocol.settings import DEFAULT_MODEL


@dataclass(frozen=True)
class Reply:
    """One choice of one prompt. A continued reply holds only what is new."""

    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: int | str | None
    seed: int
    prompt_token_ids: list[int]
    reasoning: str
    reasoning_capped: bool
    tool_calls: list[ToolCall]
    logprobs: list[Logprob]
    prompt_logprobs: list[Logprob]  # from the prompt's second token
    watermarked: bool


class LLM:
    """A model, loaded with the server's `settings`. Its methods take the HTTP API's fields as keywords.

    A wrong setting raises `SetupError`, and a wrong request `RequestError`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        from sameseed.workers.startup import load_engine  # it brings torch, which takes seconds

        self._settings = make_settings(model=os.fspath(model), **settings)
        checkpoint = open_checkpoint(self._settings.model, self._settings.revision, weights=True)
        self._model = ServedModel(self._settings, checkpoint)
        self._engine = load_engine(self._settings, checkpoint)
        self._turn = threading.Lock()  # the engine serves one thread at a time
        self._calls = itertools.count()

    @property
    def system_fingerprint(self) -> str:
        return self._engine.fingerprint

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], **options: Any
    ) -> list[Reply]:
        """Complete one prompt or several, as text or ids. Each gets `n` replies, in the prompts' order."""
        fields = self._fields(options, prompt=prompts)
        query = Query(as_prompts(fields.take(Prompts).prompt, "prompt"), fields.take(Options))
        # Scoring a prompt needs no reply.
        return self._run(replace(query, allows_empty_reply=query.options.prompt_logprobs is not None), fields)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> list[Reply]:
        """Answer one conversation, with `n` replies."""
        fields = self._fields(options, messages=messages)
        conversation, alternatives = fields.take(Conversation), fields.take(ChatLogprobs).alternatives()
        return self._run(
            Query([conversation], fields.take(Options, logprobs=alternatives), "messages"), fields
        )

    def _fields(self, options: dict[str, Any], **prompt: Any) -> Fields:
        """Through JSON, so that this door checks and means exactly what the others do."""
        for name in prompt.keys() & options.keys():
            raise RequestError(f"{name} is the first argument, not a keyword.", name)
        fields = Fields(json.dumps(options | prompt, default=_as_json).encode(), self._settings)
        fields.rename(ALIASES)
        return fields

    def _run(self, query: Query, fields: Fields) -> list[Reply]:
        if unknown := fields.finish():
            warnings.warn(f"Unknown fields: {', '.join(unknown)}", stacklevel=3)
        vocabulary, raw_bias = self._model.vocabulary, bytes(query.options.logit_bias)
        request_id = str(next(self._calls))
        plan = make_plan(
            query, bias.normalize(raw_bias, vocabulary.size) if raw_bias else None, self._model, request_id
        )
        answer = Answer(request_id, plan, vocabulary)
        with self._turn:
            self._complete(plan.requests, answer)
        return [_reply(choice) for choice in answer.choices]

    def _complete(self, requests: list[Request], answer: Answer) -> None:
        sequences = [self._engine.prepare(request) for request in requests]
        try:
            for sequence in sequences:
                self._engine.submit(sequence)
            while not answer.done:
                answer.absorb(self._engine.step())
        except BaseException:  # Ctrl-C too must leave the engine empty for the next call
            for request in requests:
                self._engine.cancel(request.id)
            raise


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes):
        return list(value)
    raise RequestError(f"A request cannot hold a value of type {type(value).__name__}.")


def _reply(choice: Choice) -> Reply:
    whole = choice.whole()
    return Reply(
        text=whole.text,
        token_ids=whole.token_ids,
        finish_reason=choice.finish_reason,
        stop_reason=choice.stop_reason,
        seed=choice.request.seed,
        prompt_token_ids=list(choice.request.prompt),
        reasoning=whole.reasoning,
        reasoning_capped=choice.reasoning_capped,
        tool_calls=whole.calls,
        logprobs=whole.logprobs,
        prompt_logprobs=choice.prompt_logprobs,
        watermarked=choice.watermarked,
    )
