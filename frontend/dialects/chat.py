"""OpenAI's /v1/chat/completions."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from sameseed.core.errors import RequestError
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat.calls import ToolCall
from sameseed.frontend.chat.conversation import Conversation, Named, NamedChoice, text_of
from sameseed.frontend.dialects.base import Delivery
from sameseed.frontend.dialects.openai import OpenAIDialect, Presentation, only_allowed
from sameseed.frontend.planning.query import Query, RequestOptions, TopLogprobs
from sameseed.frontend.reply.answer import Choice, Segment


class ChatLogprobs(Struct, frozen=True):
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class AllowedTools(Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class ObjectChoice(Struct, frozen=True):
    """One of the two is given. A client may leave `type` out, so it cannot tell them apart."""

    type: Literal["function", "allowed_tools"] = "function"
    function: Named | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(Conversation, frozen=True, kw_only=True):
    tool_choice: Literal["none", "auto", "required"] | ObjectChoice = "auto"  # type: ignore[assignment]

    def conversation(self) -> Conversation:
        values = asdict(self)
        match self.tool_choice:
            case ObjectChoice("function", Named() as function, None):
                values["tool_choice"] = NamedChoice(function)
            case ObjectChoice("allowed_tools", None, AllowedTools(mode, allowed)):
                names = [each.function.name for each in allowed]
                values |= {"tool_choice": mode, "tools": only_allowed(self.tools, names)}
            case ObjectChoice(kind):
                raise RequestError(f"tool_choice of type {kind} needs the key {kind} alone.", "tool_choice")
        return Conversation(**values)


class Chat(OpenAIDialect):
    body_types = (ChatBody, ChatLogprobs, RequestOptions, Delivery, Presentation)
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _read(self, fields: Fields) -> None:
        super()._read(fields)
        conversation = fields.take(ChatBody).conversation()
        options = fields.take(RequestOptions, logprobs=fields.take(ChatLogprobs).top_count())
        self.query = Query([conversation], options, "messages", allows_empty_reply=self.presentation.echo)
        # As in vLLM, `echo` repeats only a final message that the reply continues.
        final = conversation.messages[-1]
        echoes = self.presentation.echo and not options.completion_token_ids
        goes_on = conversation.continue_final_message or final.role == "assistant"
        self._echoed = text_of(final.content) if echoes and goes_on else ""
        self._no_text = None if conversation.tools else ""  # a calls-only stream must sum to null content

    def repeated_text(self, choice: Choice) -> str:
        return self._echoed

    def _choice(self, choice: Choice, segment: Segment) -> Json:
        text = self._echoed + segment.text if segment.first else segment.text
        written = (
            {"delta": _delta(text or self._no_text, segment)}
            if self.delivery.stream
            else {"message": _message(text, segment)}
        )
        if self.query.options.logprobs is None:
            return written | {"logprobs": None}
        return written | {
            "logprobs": {"content": self.logprobs.for_chat(segment.token_ids, segment.logprobs)}
        }

    def _place_prompt_details(self, envelope: Json, written: Json, choice: Choice) -> None:
        if choice.index == 0:
            envelope |= self._prompt_details(choice, self.query.options.prompt_logprobs is not None)


def _message(text: str, segment: Segment) -> Json:
    message: Json = {"role": "assistant", "content": text, "refusal": None} | _reasoning(segment)
    if segment.calls:
        message |= {"content": text or None, "tool_calls": [_call(call) for call in segment.calls]}
    return message


def _delta(text: str | None, segment: Segment) -> Json:
    delta: Json = {"role": "assistant", "content": text} if segment.first else {"content": text}
    if segment.calls:
        delta["tool_calls"] = [{"index": call.index} | _call(call) for call in segment.calls]
    return delta | _reasoning(segment)


def _reasoning(segment: Segment) -> Json:
    return (
        {"reasoning": segment.reasoning, "reasoning_content": segment.reasoning} if segment.reasoning else {}
    )


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
