"""The base class of dialects, and the helpers that they share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json, event
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import ALIASES, Prompt, Query, RequestOptions
from sameseed.frontend.reply.answer import Answer, Choice, Segment

DONE = b"data: [DONE]\n\n"

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Delivery(Struct, frozen=True):
    model: str | None = None
    stream: bool = False
    stream_interval: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


class Dialect(ABC):
    """One instance for each request. It writes a response with `whole`, or with `chunk`s then `closing`."""

    body_types: ClassVar[tuple[type[Struct], ...]]  # they declare its fields, for /openapi.json
    aliases: ClassVar[Mapping[str, str]] = ALIASES  # other spellings of those fields
    nested_field: ClassVar[str | None] = None  # an object whose fields count as the body's own
    ping: ClassVar[bytes] = b""  # an event for clients that would give up on a silent stream

    query: Query
    delivery: Delivery

    def __init__(self, fields: Fields, model: ServedModel) -> None:
        self.fields, self.model = fields, model
        self.created = int(time.time())
        if self.nested_field:
            fields.lift(self.nested_field)
        fields.rename(self.aliases)
        self._read(fields)
        self.query = replace(self.query, adapter=self._adapter())
        if self.query.options.structured_outputs and not self.query.options.response_format:
            # The engine's errors name `response_format` for any grammar.
            fields.record_spelling("response_format", "structured_outputs")

    @property
    def model_name(self) -> str:
        return self.delivery.model or self.model.names[0]

    @property
    def needs_whole_reply(self) -> bool:
        """False for a stream that never repeats what it has sent."""
        return True

    def repeated_text(self, choice: Choice) -> str:
        """The text from the request that is written again with this choice."""
        return ""

    @abstractmethod
    def _read(self, fields: Fields) -> None:
        """Set `query` and `delivery`."""

    @abstractmethod
    def whole(self, answer: Answer) -> Any: ...

    @abstractmethod
    def chunk(self, answer: Answer, choice: Choice, segment: Segment) -> bytes: ...

    def closing(self, answer: Answer) -> bytes:
        return DONE

    def failure(self, answer: Answer, error: RequestError) -> bytes:
        """The end of a stream that cannot be finished."""
        return event(self.error_body(error))

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return error_body(error)

    def _adapter(self) -> str | None:
        return self.model.adapter_of(self.delivery.model)

    def _take_delivery(self, fields: Fields) -> None:
        self.delivery = fields.take(Delivery)
        self.model.resolve_name(self.delivery.model)

    def _echo(self, choice: Choice) -> str:
        """The prompt as text, to go before a reply. A continued reply does not repeat it."""
        options, request = self.query.options, choice.request
        if request.reply:
            return ""
        if isinstance(choice.prompt, str) and options.truncate_prompt_tokens is None:
            return choice.prompt
        return self.model.vocabulary.decode(request.prompt, options.skip_special_tokens)


class CallsLast:
    """For a stream whose text must be over before its first call, though a model may write text after one."""

    def __init__(self) -> None:
        self._held: list[Segment] = []
        self._has_called = False

    def release(self, segment: Segment) -> Segment | None:
        """What is due, if anything. From the first call on, that is nothing until the reply's end."""
        self._held.append(segment)
        self._has_called |= bool(segment.calls)
        if not segment.last and (self._has_called or not (segment.text or segment.reasoning)):
            return None
        due, self._held = Segment.join(self._held), []
        return due


def error_body(error: RequestError) -> Json:
    """OpenAI's shape, which SGLang's clients read too."""
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def as_prompts(given: str | list[Any], field: str) -> list[Prompt]:
    """One prompt or several, each as text or as ids."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if kinds <= {int}:
        return [given]
    if int in kinds:
        raise RequestError(f"{field} mixes token ids with whole prompts.", field)
    return given


def refuse_options(options: RequestOptions, *names: str) -> None:
    """Refuse the options whose results this dialect's responses cannot carry."""
    defaults = RequestOptions()
    for name in names:
        if getattr(options, name) != getattr(defaults, name):
            raise RequestError(f"{name} is not supported on this route. Use /v1/completions.", name)


def reply_flags(choice: Choice) -> Json:
    """What every dialect reports of a finished reply, under the same names."""
    return {"watermarked": choice.watermarked, "reasoning_capped": choice.reasoning_capped}
