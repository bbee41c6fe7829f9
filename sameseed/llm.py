"""The Python API: the engine in this process, without Ray."""

import asyncio
import json
import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.messages import Logprob
from sameseed.core.settings import DEFAULT_MODEL, Scope
from sameseed.core.settings.configuration import make_settings, refuse_outside
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.chat.calls import ToolCall
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.dialects.base import Delivery, as_prompts
from sameseed.frontend.dialects.chat import ChatLogprobs
from sameseed.frontend.dialects.completions import Prompts
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import ALIASES, Query, RequestOptions
from sameseed.frontend.reply.answer import Answer, Choice
from sameseed.frontend.service.service import Service, new_request_id
from sameseed.local_backend import LocalBackend

Messages = Sequence[Mapping[str, Any]]

_engine_processes: set[int] = set()  # the id of this process, or of the one it was forked from, once it loads


@dataclass(frozen=True)
class Reply:
    """One choice of one prompt. With `completion_token_ids`, it holds only what follows them."""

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
        _refuse_a_forked_child()
        from sameseed.workers.startup import load_engine  # it imports torch, which takes seconds

        self._settings = make_settings(model=os.fspath(model), **settings)
        refuse_outside(self._settings, Scope.LLM, "in LLM, which is one engine with no server")
        checkpoint = open_checkpoint(self._settings.model, self._settings.revision, weights=True)
        served = ServedModel(self._settings, checkpoint)
        _engine_processes.add(os.getpid())
        self._engine = load_engine(self._settings, checkpoint)
        self._service = Service(served, LocalBackend(self._engine))
        # The service needs an event loop, and the caller's thread may already run one, as a notebook's does.
        self._loop = loop = asyncio.new_event_loop()
        threading.Thread(target=_run_until_stopped, args=[loop], name="sameseed-loop", daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False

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
        return self._run(Query(as_prompts(given, "prompt"), checked, "prompt", is_scoring), fields)

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> list[Reply]:
        """Answer one conversation or several. Each gets `n` replies, in the conversations' order."""
        is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        first, *others = messages if is_batch else [messages]
        fields = self._fields(options, "messages", first)
        conversation, top_count = fields.take(Conversation), fields.take(ChatLogprobs).top_count()
        checked = fields.take(RequestOptions, logprobs=top_count)
        if others and checked.completion_token_ids:
            raise RequestError("completion_token_ids needs one conversation.", "completion_token_ids")
        parsed = [self._fields({}, "messages", each).take(Conversation).messages for each in others]
        conversations = [replace(conversation, messages=each) for each in parsed]
        return self._run(Query([conversation, *conversations], checked, "messages"), fields)

    def _fields(self, options: dict[str, Any], name: str, prompt: object) -> Fields:
        """Encode the keywords as JSON, so that they are checked exactly as an HTTP body is."""
        if name in options:
            raise RequestError(f"{name} is the first argument, not a keyword.", name)
        body = options | {name: prompt}
        if isinstance(biases := body.get("logit_bias"), Mapping):
            # Token ids often come from an array, and json.dumps does not call `default` for keys.
            body["logit_bias"] = {
                _as_json(key) if hasattr(key, "tolist") else key: biases[key] for key in biases
            }
        try:
            encoded = json.dumps(body, default=_as_json).encode()
        except TypeError as error:
            raise RequestError(f"A request must be like JSON: {error}.") from None
        fields = Fields(encoded, self._settings, self._service.model.request_defaults.by_name)
        fields.rename(ALIASES)
        return fields

    def _run(self, query: Query, fields: Fields) -> list[Reply]:
        _refuse_a_forked_child()
        if unknown := fields.finish():
            warnings.warn(f"Unknown fields: {', '.join(unknown)}", stacklevel=3)
        call = asyncio.run_coroutine_threadsafe(self._answer(query), self._loop)
        try:
            with fields.errors_in_client_spelling():
                answer = call.result()
        finally:
            call.cancel()  # after Ctrl-C, this takes the requests out of the engine
        if unenforced := answer.unenforced_keywords:
            warnings.warn(f"Schema keywords that are not enforced: {', '.join(unenforced)}", stacklevel=3)
        return [_reply(choice) for choice in answer.choices]

    async def _answer(self, query: Query) -> Answer:
        async with self._service.generate(query, Delivery(), new_request_id()) as (answer, generation):
            async for outputs in generation:
                answer.absorb(outputs)
        return answer


def _refuse_a_forked_child() -> None:
    """A fork has none of the threads of the engine or of torch, and would wait for them for ever."""
    if _engine_processes - {os.getpid()}:
        raise RuntimeError(
            "This process was forked from one that had loaded an LLM, and cannot run one. Start it with "
            'multiprocessing.get_context("spawn") and make the LLM there, or share one LLM among threads.'
        )


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with closing(loop):
        loop.run_forever()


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
