"""The setting `request_defaults`: the server's own values for the fields that a request leaves out."""

import difflib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from sameseed.core.errors import RequestError, SetupError
from sameseed.core.settings import Settings
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.chat.conversation import Conversation, Message
from sameseed.frontend.planning.query import ALIASES, Prompt, Query, RequestOptions

_CHAT_FIELDS = ("chat_template_kwargs", "reasoning_effort", "include_reasoning", "parallel_tool_calls")
# Some routes cannot return several choices or logprobs, and a continuation belongs to one reply.
_PER_REQUEST = ("n", "logprobs", "prompt_logprobs", "completion_token_ids")
_OPTION_FIELDS = tuple(name for name in RequestOptions.__struct_fields__ if name not in _PER_REQUEST)
# A request can override these through other fields, so they wait until its dialect has translated it.
_APPLIED_LATE = ("response_format", "structured_outputs", "reasoning_effort", "chat_template_kwargs")
_SWITCHES = ("enable_thinking", "thinking")  # the template variables that turn reasoning on


class RequestDefaults:
    """`Fields` fills in `by_name` as it reads a body, and `complete` applies the rest to the query.

    Raises `SetupError` for a name or a value that no request could have.
    """

    def __init__(self, settings: Settings) -> None:
        with blaming_the_setting():
            fields = _as_fields(settings)
            given = [name for name in (*_OPTION_FIELDS, *_CHAT_FIELDS) if name in fields]
            self._options = fields.take(RequestOptions)
            self._chat = fields.take(Conversation, messages=[Message("user", "Hi")])
        self._is_for_chats = any(name in _CHAT_FIELDS for name in given)
        self.by_name: dict[str, Any] = {
            name: getattr(self._chat if name in _CHAT_FIELDS else self._options, name)
            for name in given
            if name not in _APPLIED_LATE
        }

    def sample_query(self) -> Query:
        """A request that takes every default, to try them on the model."""
        return Query([self._chat if self._is_for_chats else [0]], self._options)

    def complete(self, query: Query) -> Query:
        options, defaults = query.options, self._options
        if options.response_format is None and options.structured_outputs is None:
            options = replace(
                options,
                response_format=defaults.response_format,
                structured_outputs=defaults.structured_outputs,
            )
        if (
            options.max_tokens is not None
            and options.max_tokens < (options.min_tokens or 0) == defaults.min_tokens
        ):
            options = replace(options, min_tokens=options.max_tokens)
        prompts: list[Prompt] = [
            self.complete_chat(each) if isinstance(each, Conversation) else each for each in query.prompts
        ]
        return replace(query, prompts=prompts, options=options)

    def complete_chat(self, chat: Conversation) -> Conversation:
        """Template variables are merged one by one. Either way of switching reasoning overrides both."""
        effort, variables = self._chat.reasoning_effort, dict(self._chat.chat_template_kwargs)
        if chat.reasoning_effort or chat.chat_template_kwargs.keys() & _SWITCHES:
            effort = chat.reasoning_effort
            variables = {name: value for name, value in variables.items() if name not in _SWITCHES}
        return replace(
            chat, reasoning_effort=effort, chat_template_kwargs=variables | chat.chat_template_kwargs
        )


@contextmanager
def blaming_the_setting() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise SetupError(f"request_defaults: {error.message}") from None


def _as_fields(settings: Settings) -> Fields:
    """The defaults as a JSON body, so that they are checked exactly as a request is."""
    allowed = [*_OPTION_FIELDS, *_CHAT_FIELDS, *ALIASES]
    for name in settings.request_defaults:
        if name in _PER_REQUEST:
            raise RequestError(f"{name} cannot have a default. Give it in each request.")
        if name == "logprobs_mode":
            raise RequestError("logprobs_mode is a setting of its own.")
        if name not in allowed:
            nearest = difflib.get_close_matches(name.lower(), allowed, n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise RequestError(f"{name!r} is not a field that can have a default.{hint}")
    try:
        fields = Fields(json.dumps(settings.request_defaults).encode(), settings)
    except (TypeError, ValueError) as error:  # YAML has dates too, and Python has anything
        raise RequestError(str(error)) from None
    fields.rename(ALIASES)
    return fields
