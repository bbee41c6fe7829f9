"""A call's arguments, read as JSON, so that they are checked exactly as an HTTP body is."""

import json
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.frontend.body.fields import Body, Fields
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.dialects.base import as_prompts
from sameseed.frontend.dialects.chat import ChatLogprobs
from sameseed.frontend.dialects.completions import Prompts
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import ALIASES, Prompt, Query, RequestOptions

Messages = Sequence[Mapping[str, Any]]
Each = Sequence[Mapping[str, Any]]


class ModelName(Struct, frozen=True):
    model: str | None = None


@dataclass(frozen=True)
class Part:
    """Prompts with the same fields: all those of a call, or with `each` just one."""

    prompts: list[Prompt]
    chat_logprobs: ChatLogprobs | None  # None unless the prompts are conversations
    options: RequestOptions
    name: ModelName
    sources: tuple[Fields, ...]
    unknown: list[str]  # fields, under `unknown_fields: warn`
    index: int | None = None  # in `each`

    @property
    def prompt_field(self) -> str:
        return "prompt" if self.chat_logprobs is None else "messages"

    def query(self, adapter: str | None) -> Query:
        options = self.options
        if self.chat_logprobs is None:
            return Query(self.prompts, options, "prompt", options.prompt_logprobs is not None, adapter)
        if len(self.prompts) > 1 and options.completion_token_ids:
            raise RequestError("completion_token_ids needs one conversation.", "completion_token_ids")
        options = replace(options, logprobs=self.chat_logprobs.top_count())
        return Query(self.prompts, options, "messages", adapter=adapter)

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Make a `RequestError` spell its field as the caller did, and name its entry of `each`."""
        with _naming_the_entry(self.index), ExitStack() as stack:
            for fields in self.sources:
                stack.enter_context(fields.errors_in_client_spelling())
            yield


def read_prompts(model: ServedModel, prompts: object, options: Mapping[str, Any]) -> Part:
    fields = _fields(model, options, "prompt", prompts)
    return _part(as_prompts(fields.take(Prompts).prompt, "prompt"), None, fields)


def read_conversations(model: ServedModel, messages: Any, options: Mapping[str, Any]) -> Part:
    is_batch = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
    first, *others = messages if is_batch else [messages]
    fields = _fields(model, options, "messages", first)
    conversation = fields.take(Conversation)
    parsed = [_fields(model, {}, "messages", each).take(Conversation).messages for each in others]
    conversations = [conversation, *(replace(conversation, messages=each) for each in parsed)]
    return _part([*conversations], fields.take(ChatLogprobs), fields)


def split(model: ServedModel, shared: Part, each: Each) -> list[Part]:
    """A part for each prompt. They refer to one copy of the shared fields, which may be long lists."""
    if not isinstance(each, Sequence) or not all(isinstance(own, Mapping) for own in each):
        raise RequestError("each must be a list with a dict of fields for every prompt.", "each")
    if len(each) != len(shared.prompts):
        message = f"each has a length of {len(each)}, and the number of prompts is {len(shared.prompts)}."
        raise RequestError(message, "each")
    parts = []
    for index, (prompt, own) in enumerate(zip(shared.prompts, each, strict=True)):
        with _naming_the_entry(index):
            fields, chat_logprobs = _fields(model, own, shared.prompt_field, None), shared.chat_logprobs
            if isinstance(prompt, Conversation) and chat_logprobs is not None:
                prompt = _overlaid(prompt, fields, messages=prompt.messages)
                chat_logprobs = _overlaid(chat_logprobs, fields)
            options, name = _overlaid(shared.options, fields), _overlaid(shared.name, fields)
            sources, unknown = (*shared.sources, fields), shared.unknown + fields.finish()
            parts.append(Part([prompt], chat_logprobs, options, name, sources, unknown, index))
    return parts


def unknown_in(parts: list[Part]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in part.unknown))


def _part(prompts: list[Prompt], chat_logprobs: ChatLogprobs | None, fields: Fields) -> Part:
    options, name = fields.take(RequestOptions), fields.take(ModelName)
    return Part(prompts, chat_logprobs, options, name, (fields,), fields.finish())


def _overlaid(shared: Body, fields: Fields, **required: Any) -> Body:
    given = [name for name in shared.__struct_fields__ if name in fields]
    own = fields.take(type(shared), **required)
    return replace(shared, **{name: getattr(own, name) for name in given})


@contextmanager
def _naming_the_entry(index: int | None) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if index is None:
            raise
        raise RequestError(f"each[{index}]: {error.message}", error.param, error.status, error.code) from None


def _fields(model: ServedModel, options: Mapping[str, Any], name: str, prompt: object) -> Fields:
    if name in options:
        raise RequestError(f"{name} is the first argument, not a keyword.", name)
    body = {**options, name: prompt}
    if isinstance(biases := body.get("logit_bias"), Mapping):
        # Token ids often come from an array, and json.dumps does not call `default` for keys.
        body["logit_bias"] = {_as_json(key) if hasattr(key, "tolist") else key: biases[key] for key in biases}
    try:
        encoded = json.dumps(body, default=_as_json).encode()
    except TypeError as error:
        raise RequestError(f"A request must be like JSON: {error}.") from None
    fields = Fields(encoded, model.settings, model.request_defaults.by_name)
    fields.rename(ALIASES)
    return fields


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's numbers and arrays
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set) and not isinstance(value, bytes):
        return list(value)
    raise RequestError(f"A request cannot hold a value of type {type(value).__name__}.")
