"""The Python API: the engine in this process, without Ray."""

import itertools
import json
import os
import threading
import warnings
from collections.abc import Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.messages import Logprob
from sameseed.core.settings import DEFAULT_MODEL, Scope
from sameseed.core.settings.configuration import make_settings, refuse_outside
from sameseed.frontend import bias
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.chat.calls import ToolCall
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.dialects.base import as_prompts
from sameseed.frontend.dialects.chat import ChatLogprobs
from sameseed.frontend.dialects.completions import Prompts
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.plan import RequestPlan, make_plan
from sameseed.frontend.planning.query import ALIASES, Query, RequestOptions
from sameseed.frontend.reply.answer import Answer, Choice

Messages = Sequence[Mapping[str, Any]]

_normalize_bias = lru_cache(maxsize=4)(bias.normalize)  # a long list tends to come again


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
        refuse_outside(self._settings, Scope.LLM, "in LLM, which is one engine with no server")
        checkpoint = open_checkpoint(self._settings.model, self._settings.revision, weights=True)
        self._model = ServedModel(self._settings, checkpoint)
        self._engine = load_engine(self._settings, checkpoint)
        # On a thread of its own, the engine takes one call at a time, and Ctrl-C cannot tear a step.
        self._engine_thread = ThreadPoolExecutor(1, "sameseed-engine")
        self._numbers = itertools.count()

    @property
    def system_fingerprint(self) -> str:
        return self._engine.fingerprint

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], **options: Any
    ) -> list[Reply]:
        """Complete one prompt or several, as text or ids. Each gets `n` replies, in the prompts' order."""
        fields = self._fields(options, "prompt", prompts)
        given, checked = fields.take(Prompts).prompt, fields.take(RequestOptions)
        is_scoring = checked.prompt_logprobs is not None
        return self._run(
            [self._plan(Query(as_prompts(given, "prompt"), checked, "prompt", is_scoring), fields)]
        )

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> list[Reply]:
        """Answer one conversation or several. Each gets `n` replies, in the conversations' order."""
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        plans: list[RequestPlan] = []
        for each in messages if is_batch else [messages]:
            fields = self._fields(options, "messages", each)
            conversation, alternatives = fields.take(Conversation), fields.take(ChatLogprobs).top_count()
            checked = fields.take(RequestOptions, logprobs=alternatives)
            if plans and checked.completion_token_ids:
                raise RequestError("completion_token_ids needs one conversation.", "completion_token_ids")
            plans.append(self._plan(Query([conversation], checked, "messages"), fields))
        return self._run(plans)

    def _fields(self, options: dict[str, Any], name: str, prompt: object) -> Fields:
        """Through JSON, so that this door checks and means exactly what the others do."""
        if name in options:
            raise RequestError(f"{name} is the first argument, not a keyword.", name)
        body = options | {name: prompt}
        if isinstance(biases := body.get("logit_bias"), Mapping):
            # json offers no hook for keys, and ids often come out of an array.
            body["logit_bias"] = {
                _as_json(key) if hasattr(key, "tolist") else key: biases[key] for key in biases
            }
        try:
            encoded = json.dumps(body, default=_as_json).encode()
        except TypeError as error:
            raise RequestError(f"A request must be like JSON: {error}.") from None
        fields = Fields(encoded, self._settings)
        fields.rename(ALIASES)
        return fields

    def _plan(self, query: Query, fields: Fields) -> RequestPlan:
        if unknown := fields.finish():
            warnings.warn(f"Unknown fields: {', '.join(unknown)}", stacklevel=3)
        raw_bias = bytes(query.options.logit_bias)
        packed = _normalize_bias(raw_bias, self._model.vocabulary.size) if raw_bias else None
        with fields.errors_in_client_spelling():
            return make_plan(query, packed, self._model, str(next(self._numbers)))

    def _run(self, plans: list[RequestPlan]) -> list[Reply]:
        answers = [Answer(plan, self._model.vocabulary) for plan in plans]
        abandoned = threading.Event()
        try:
            self._engine_thread.submit(self._complete, answers, abandoned).result()
        finally:
            abandoned.set()
        return [_reply(choice) for answer in answers for choice in answer.choices]

    def _complete(self, answers: list[Answer], abandoned: threading.Event) -> None:
        engine = self._engine
        owners = {choice.request.id: answer for answer in answers for choice in answer.choices}
        for sequence in [engine.prepare(choice.request) for answer in answers for choice in answer.choices]:
            engine.submit(sequence)
        try:
            while not (engine.idle or abandoned.is_set()):
                for output in engine.step():
                    owners[output.id].absorb([output])
        finally:
            for request_id in owners:
                engine.cancel(request_id)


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
