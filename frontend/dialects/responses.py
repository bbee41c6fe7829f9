"""OpenAI's /v1/responses, without state."""

import itertools

from msgspec import Raw, Struct

from sameseed.core.errors import RequestError
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json, event
from sameseed.frontend.chat.calls import ToolCall
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.dialects.base import CallsLast, Delivery, Dialect, refuse_options, reply_flags
from sameseed.frontend.dialects.logprobs import LogprobWriter
from sameseed.frontend.dialects.openai import StreamOptions
from sameseed.frontend.dialects.responses_input import ResponsesBody
from sameseed.frontend.planning.query import ALIASES, Query, RequestOptions
from sameseed.frontend.reply.answer import Answer, Choice, Segment, Usage

# Chat completions' names for the fields that this route calls input, reasoning, text and include.
_CHAT_NAMES = ("messages", "reasoning_effort", "response_format", "logprobs")
_TEXT_EVENTS = {"reasoning": "response.reasoning_text", "message": "response.output_text"}


class Streaming(Struct, frozen=True):
    stream_options: StreamOptions = StreamOptions()  # the last event always has the usage


class Responses(Dialect):
    """The output is the reasoning, then the message, then the calls. A stream writes them in that order."""

    body_types = (ResponsesBody, Conversation, RequestOptions, Delivery, Streaming)
    aliases = ALIASES | {"max_output_tokens": "max_tokens"}

    def _read(self, fields: Fields) -> None:
        for name in _CHAT_NAMES:
            if name in fields:
                raise RequestError(f"{name} belongs to /v1/chat/completions, not to this route.", name)
        self._take_delivery(fields)
        if fields.take(Streaming).stream_options.continuous_usage_stats:
            raise RequestError("continuous_usage_stats is not supported on this route.", "stream_options")
        self._body = body = fields.take(ResponsesBody)
        self._conversation = fields.take(Conversation, **body.conversation_fields())
        options = fields.take(RequestOptions, **body.option_fields())
        refuse_options(options, "n", "prompt_logprobs")
        fields.record_spelling("response_format", "text.format")
        fields.record_spelling("reasoning_effort", "reasoning.effort")
        self.query = Query([self._conversation], options, "input")
        self._writer = LogprobWriter(self.model.vocabulary)
        self._sequence = itertools.count()
        self._opened: list[str] = []  # the kinds of item that the stream has begun
        self._calls_last = CallsLast()
        self._has_begun = False

    def whole(self, answer: Answer) -> Json:
        choice = answer.choices[0]
        whole, cut = choice.whole(), choice.finish_reason == "length"
        items = [self._item(answer, kind, whole) for kind in _kinds(whole)]
        response = (
            self._response(answer)
            | reply_flags(choice)
            | {
                "status": "incomplete" if cut else "completed",
                "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
                "output": items + [_call_item(call) for call in whole.calls],
                "usage": _usage(answer.usage()),
            }
        )
        if self.query.options.return_token_ids:
            response |= {"token_ids": whole.token_ids, "prompt_token_ids": choice.request.prompt}
        return response

    def chunk(self, answer: Answer, choice: Choice, segment: Segment) -> bytes:
        events = self._begin(answer)
        if due := self._calls_last.release(segment):
            events += self._deltas(answer, due)
        return b"".join(events)

    def closing(self, answer: Answer) -> bytes:
        whole, response = answer.choices[0].whole(), self.whole(answer)
        events = [line for kind in _kinds(whole) for line in self._open(answer, kind)] + self._close(answer)
        for index, call in enumerate(whole.calls, len(self._opened)):
            events += self._call_events(call, index)
        return b"".join([*events, self._event(f"response.{response['status']}", response=response)])

    def failure(self, answer: Answer, error: RequestError) -> bytes:
        """OpenAI's client raises an exception only for an event that has the key `error`."""
        events, body = self._begin(answer), self.error_body(error)
        events.append(self._event("error", code=error.code, message=error.message, param=error.param, **body))
        cause = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": error.message,
        }
        response = self._response(answer) | {"status": "failed", "error": cause}
        return b"".join([*events, self._event("response.failed", response=response)])

    def _begin(self, answer: Answer) -> list[bytes]:
        if self._has_begun:
            return []
        self._has_begun, response = True, self._response(answer)
        return [self._event(name, response=response) for name in ("response.created", "response.in_progress")]

    def _deltas(self, answer: Answer, segment: Segment) -> list[bytes]:
        events = []
        for kind, text in (("reasoning", segment.reasoning), ("message", segment.text)):
            if text:
                events += self._open(answer, kind)
                details: Json = {"logprobs": self._logprobs(segment)} if kind == "message" else {}
                is_final = not segment.calls and (kind == "message" or not segment.text)
                if is_final and self.query.options.return_token_ids:
                    details["token_ids"] = segment.token_ids
                events.append(
                    self._event(f"{_TEXT_EVENTS[kind]}.delta", delta=text, **self._place(answer), **details)
                )
        return events

    def _open(self, answer: Answer, kind: str) -> list[bytes]:
        if kind in self._opened:
            return []
        events = self._close(answer)
        self._opened.append(kind)
        item, place = self._item(answer, kind, Segment()), self._place(answer)
        begun = item | {"status": "in_progress", "content": []}
        events.append(
            self._event("response.output_item.added", output_index=place["output_index"], item=begun)
        )
        return [*events, self._event("response.content_part.added", part=item["content"][0], **place)]

    def _close(self, answer: Answer) -> list[bytes]:
        if not self._opened:
            return []
        kind, place = self._opened[-1], self._place(answer)
        item = self._item(answer, kind, answer.choices[0].whole())
        part = item["content"][0]
        details = {"logprobs": part["logprobs"]} if kind == "message" else {}
        return [
            self._event(f"{_TEXT_EVENTS[kind]}.done", text=part["text"], **place, **details),
            self._event("response.content_part.done", part=part, **place),
            self._event("response.output_item.done", output_index=place["output_index"], item=item),
        ]

    def _call_events(self, call: ToolCall, index: int) -> list[bytes]:
        item = _call_item(call)
        place, begun = (
            {"item_id": item["id"], "output_index": index},
            item | {"status": "in_progress", "arguments": ""},
        )
        return [
            self._event("response.output_item.added", output_index=index, item=begun),
            self._event("response.function_call_arguments.delta", delta=call.arguments, **place),
            self._event(
                "response.function_call_arguments.done", name=call.name, arguments=call.arguments, **place
            ),
            self._event("response.output_item.done", output_index=index, item=item),
        ]

    def _event(self, kind: str, /, **details: object) -> bytes:
        return event({"type": kind, "sequence_number": next(self._sequence), **details}, kind)

    def _place(self, answer: Answer) -> Json:
        """The fields that locate an event in the item that is being streamed."""
        return {
            "item_id": _item_id(answer, self._opened[-1]),
            "output_index": len(self._opened) - 1,
            "content_index": 0,
        }

    def _item(self, answer: Answer, kind: str, whole: Segment) -> Json:
        item = {"type": kind, "id": _item_id(answer, kind), "status": "completed"}
        if kind == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": whole.reasoning}]}
        part = {
            "type": "output_text",
            "text": whole.text,
            "annotations": [],
            "logprobs": self._logprobs(whole),
        }
        status = "incomplete" if answer.choices[0].finish_reason == "length" else "completed"
        return item | {"role": "assistant", "status": status, "content": [part]}

    def _logprobs(self, segment: Segment) -> list[Raw]:
        return self._writer.for_chat(segment.token_ids, segment.logprobs) if segment.logprobs else []

    def _response(self, answer: Answer) -> Json:
        body, request = self._body, answer.choices[0].request
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": self.created,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": self.model_name,
            "output": [],
            "instructions": body.instructions,
            "max_output_tokens": self.query.options.max_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": self._conversation.parallel_tool_calls,
            "reasoning": body.reasoning,
            "store": False,
            "temperature": request.sampling.temperature,
            "text": body.text if body.text.format else {"format": {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_p": request.sampling.top_p,
            "truncation": body.truncation,
            "seed": request.seed,
            "system_fingerprint": answer.fingerprint,
        }


def _kinds(whole: Segment) -> list[str]:
    """The text items of a finished reply. An empty reply gets one empty message."""
    has_message = bool(whole.text) or not (whole.reasoning or whole.calls)
    return ["reasoning"] * bool(whole.reasoning) + ["message"] * has_message


def _item_id(answer: Answer, kind: str) -> str:
    return f"{'rs' if kind == 'reasoning' else 'msg'}_{answer.id}"


def _call_item(call: ToolCall) -> Json:
    return {
        "type": "function_call",
        "id": f"fc_{call.id}",
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
        "status": "completed",
    }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.reply_tokens,
    }
