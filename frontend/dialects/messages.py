"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json, event
from sameseed.frontend.chat.calls import ToolCall
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.dialects.base import CallsLast, Delivery, Dialect, refuse_options, reply_flags
from sameseed.frontend.dialects.messages_blocks import Text, Thinking, ToolUse
from sameseed.frontend.dialects.messages_input import MessagesBody
from sameseed.frontend.dialects.utilities import encode_chat
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import ALIASES, NamedSchema, Query, RequestOptions, ResponseFormat
from sameseed.frontend.reply.answer import Answer, Choice, Segment, Usage

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def _event(kind: str, /, **details: object) -> bytes:
    return event({"type": kind, **details}, kind)


class Messages(Dialect):
    """The content is the thinking, then the text, then the calls. A stream writes them in that order."""

    body_types = (MessagesBody, Conversation, RequestOptions, Delivery)
    aliases = ALIASES | {"stop_sequences": "stop"}
    ping = _event("ping")

    def _read(self, fields: Fields) -> None:
        self.delivery = fields.take(Delivery)
        # Agents ask for Anthropic's models by name, for side tasks even when they are told of another.
        if (name := self.delivery.model or "").startswith("claude-") and name not in self.model.all_names:
            self.delivery = replace(self.delivery, model=None)
        self.model.resolve_name(self.delivery.model)
        body = fields.take(MessagesBody)
        self._translate_settings(body, fields)
        conversation = _continued(fields.take(Conversation, **body.conversation_fields()))
        options = fields.take(RequestOptions)
        refuse_options(options, "n", "logprobs", "prompt_logprobs")
        self.query = Query([conversation], options, "messages", allows_empty_reply=True)
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._calls_last = CallsLast()
        self._blocks = _BlockStream(self._hides_thinking, options.return_token_ids)

    def _translate_settings(self, body: MessagesBody, fields: Fields) -> None:
        if body.tool_choice.disable_parallel_tool_use is not None:
            is_parallel = not body.tool_choice.disable_parallel_tool_use
            fields.add("parallel_tool_calls", is_parallel, "tool_choice.disable_parallel_tool_use")
        formats = {"output_config.format": body.output_config.format, "output_format": body.output_format}
        for spelling, wanted in formats.items():
            if wanted:
                fields.add(
                    "response_format", ResponseFormat(wanted.type, NamedSchema(wanted.schema)), spelling
                )
        # Agents send these whatever the model, and one that cannot reason keeps within any budget.
        if self.model.markers:
            if effort := body.effort():
                spelling = "thinking" if body.thinking else "output_config.effort"
                fields.add("reasoning_effort", self.model.template.traits.nearest_effort(effort), spelling)
            if body.thinking and body.thinking.budget_tokens is not None:
                fields.add("reasoning_max_tokens", body.thinking.budget_tokens, "thinking.budget_tokens")

    @staticmethod
    def error_body(error: RequestError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def whole(self, answer: Answer) -> Json:
        choice = answer.choices[0]
        whole = choice.whole()
        content: list[object] = (
            [Thinking.signed(whole.reasoning, self._hides_thinking)] if whole.reasoning else []
        )
        content += [Text(whole.text)] if whole.text else []
        # The model's JSON may span lines, and a batch result must not.
        content += [
            _tool_use(call, Raw(msgspec.json.format(call.arguments, indent=-1))) for call in whole.calls
        ]
        message = self._message(answer) | {"content": content} | self._stop(choice) | reply_flags(choice)
        return message | ({"token_ids": whole.token_ids} if self.query.options.return_token_ids else {})

    def chunk(self, answer: Answer, choice: Choice, segment: Segment) -> bytes:
        events = [_event("message_start", message=self._message(answer))] if segment.first else []
        if due := self._calls_last.release(segment):
            events += self._blocks.write(due)
        return b"".join(events)

    def closing(self, answer: Answer) -> bytes:
        choice = answer.choices[0]
        ending = {"delta": self._stop(choice), "usage": _usage(answer.usage())} | reply_flags(choice)
        events = [_event("message_delta", **ending, **self._blocks.unsent_ids()), _event("message_stop")]
        return b"".join(self._blocks.stop() + events)

    def failure(self, answer: Answer, error: RequestError) -> bytes:
        return event(self.error_body(error), "error")

    def _message(self, answer: Answer) -> Json:
        request = answer.choices[0].request
        message: Json = {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(answer.usage()),
            "seed": request.seed,
            "system_fingerprint": answer.fingerprint,
        }
        return message | ({"prompt_token_ids": request.prompt} if self.query.options.return_token_ids else {})

    def _stop(self, choice: Choice) -> Json:
        request, sequence = choice.request, None
        if choice.finish_reason == "length":
            fills_context = len(request.prompt) + request.max_tokens == self.model.context_length
            is_cut_early = fills_context and request.max_tokens != self.query.options.max_tokens
            reason = "model_context_window_exceeded" if is_cut_early else "max_tokens"
        elif choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(choice.stop_reason, str):
            reason, sequence = "stop_sequence", choice.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


class _BlockStream:
    """The events of a reply's content blocks, of which one is open at a time."""

    def __init__(self, hides_thinking: bool, returns_ids: bool) -> None:
        self._hides_thinking, self._returns_ids = hides_thinking, returns_ids
        self._index = 0
        self._open: Struct | None = None  # the block as it began
        self._thought: list[str] = []
        self._ids: list[int] = []

    def write(self, segment: Segment) -> list[bytes]:
        """Ids go with a segment's last delta, so that a client can continue after any event that has them."""
        events = []
        self._ids += segment.token_ids
        if segment.reasoning:
            events += self._start(Thinking(""))
            self._thought.append(segment.reasoning)
            if not self._hides_thinking:
                is_last = not (segment.text or segment.calls)
                events.append(self._delta("thinking_delta", is_last, thinking=segment.reasoning))
        if segment.text:
            events += [
                *self._start(Text("")),
                self._delta("text_delta", not segment.calls, text=segment.text),
            ]
        for call in segment.calls:
            events += self._start(_tool_use(call, {}))
            events.append(self._delta("input_json_delta", False, partial_json=call.arguments))
        return events

    def stop(self) -> list[bytes]:
        if self._open is None:
            return []
        events = []
        if self._thought:
            signature = Thinking.signed("".join(self._thought), self._hides_thinking).signature
            events.append(self._delta("signature_delta", False, signature=signature))
        events.append(_event("content_block_stop", index=self._index))
        self._index, self._open, self._thought = self._index + 1, None, []
        return events

    def unsent_ids(self) -> Json:
        ids, self._ids = self._ids, []
        return {"token_ids": ids} if self._returns_ids else {}

    def _start(self, block: Struct) -> list[bytes]:
        if block == self._open:
            return []
        events, self._open = self.stop(), block
        return [*events, _event("content_block_start", index=self._index, content_block=block)]

    def _delta(self, kind: str, with_ids: bool, **content: str) -> bytes:
        ids = self.unsent_ids() if with_ids else {}
        return _event("content_block_delta", index=self._index, delta={"type": kind, **content}, **ids)


def count_tokens(fields: Fields, model: ServedModel) -> Json:
    """It counts a prompt that is too long for the context too, since that is how clients find out."""
    query = Messages(fields, model).query
    assert query.conversation
    with fields.errors_in_client_spelling():
        ids = encode_chat(query.conversation, bool(query.options.add_special_tokens), model)
    return {"input_tokens": len(ids) + len(query.options.completion_token_ids)}


def _continued(conversation: Conversation) -> Conversation:
    """A final message of the assistant's is the start of the reply."""
    final = conversation.messages[-1]
    if final.role != "assistant" or conversation.add_generation_prompt is not None:
        return conversation
    if final.tool_calls or not final.content:
        message = "messages ends with the assistant's turn, which can be continued only if it ends in text."
        raise RequestError(message, "messages")
    return replace(conversation, continue_final_message=True)


def _tool_use(call: ToolCall, arguments: Any) -> ToolUse:
    return ToolUse(call.id, call.name, arguments)


def _usage(usage: Usage) -> Json:
    """The three counts of the input add up to the prompt. Writing to the cache is not set apart."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.reply_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
