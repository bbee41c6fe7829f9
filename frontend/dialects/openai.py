"""What OpenAI's chat and text completions share: the envelope, usage, and a choice's extra fields."""

from abc import abstractmethod
from typing import ClassVar

from msgspec import Struct

from sameseed.core.errors import RequestError
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json, event, excerpt
from sameseed.frontend.chat.conversation import Tool
from sameseed.frontend.dialects.base import DONE, Dialect, reply_flags
from sameseed.frontend.dialects.logprobs import LogprobWriter
from sameseed.frontend.reply.answer import Answer, Choice, Segment, Usage


class StreamOptions(Struct, frozen=True, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # events are never padded


class Presentation(Struct, frozen=True):
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_tokens_as_token_ids: bool = False


class OpenAIDialect(Dialect):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _read(self, fields: Fields) -> None:
        self._take_delivery(fields)
        self.presentation = fields.take(Presentation)
        self.logprobs = LogprobWriter(self.model.vocabulary, self.presentation.return_tokens_as_token_ids)

    @property
    def needs_whole_reply(self) -> bool:
        return not self.delivery.stream

    @abstractmethod
    def _choice(self, choice: Choice, segment: Segment) -> Json:
        """The fields that hold a segment's text and its logprobs."""

    @abstractmethod
    def _place_prompt_details(self, envelope: Json, written: Json, choice: Choice) -> None:
        """Put `_prompt_details` where this route's clients look for them."""

    def whole(self, answer: Answer) -> Json:
        segments = [(choice, choice.whole()) for choice in answer.choices]
        return self._envelope(answer, self.whole_object, segments) | {"usage": _usage(answer.usage())}

    def chunk(self, answer: Answer, choice: Choice, segment: Segment) -> bytes:
        envelope = self._envelope(answer, self.chunk_object, [(choice, segment)])
        wanted = self.presentation.stream_options
        if wanted.include_usage and wanted.continuous_usage_stats:
            envelope["usage"] = _usage(answer.usage())
        return event(envelope)

    def closing(self, answer: Answer) -> bytes:
        if not self.presentation.stream_options.include_usage:
            return DONE
        return event(self._envelope(answer, self.chunk_object, []) | {"usage": _usage(answer.usage())}) + DONE

    def _envelope(self, answer: Answer, kind: str, segments: list[tuple[Choice, Segment]]) -> Json:
        envelope: Json = {
            "id": f"{self.id_prefix}-{answer.id}",
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "system_fingerprint": answer.fingerprint,
            "choices": [],
        }
        for choice, segment in segments:
            written = {"index": choice.index} | self._choice(choice, segment) | self._status(choice, segment)
            envelope["choices"].append(written)
            if segment.first:
                self._place_prompt_details(envelope, written, choice)
        return envelope

    def _status(self, choice: Choice, segment: Segment) -> Json:
        status: Json = {"finish_reason": None, "seed": choice.request.seed}
        if segment.last:
            status |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
            status |= reply_flags(choice)
        if self.query.options.return_token_ids:
            status["token_ids"] = segment.token_ids
        return status

    def _prompt_details(self, choice: Choice, with_logprobs: bool) -> Json:
        details: Json = {} if self.delivery.stream else {"prompt_logprobs": None}
        if self.query.options.return_token_ids:
            details["prompt_token_ids"] = choice.request.prompt
        if with_logprobs:
            details["prompt_logprobs"] = self.logprobs.for_prompt(
                choice.request.prompt, choice.prompt_logprobs
            )
        return details


def only_allowed(tools: list[Tool], names: list[str]) -> list[Tool]:
    """For a `tool_choice` of type `allowed_tools`. The model is not shown what it may not call."""
    allowed = set(names)
    if unknown := allowed - {tool.function.name for tool in tools}:
        raise RequestError(
            f"tool_choice names {excerpt(min(unknown))}, which is not in tools.", "tool_choice"
        )
    return [tool for tool in tools if tool.function.name in allowed]


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.reply_tokens,
        "total_tokens": usage.prompt_tokens + usage.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_drafts,
            "rejected_prediction_tokens": usage.rejected_drafts,
        },
    }
