"""Finding the tool calls in a reply's text as it arrives."""

import string
from collections.abc import Collection
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from sameseed.core import seeds
from sameseed.core.messages import Request
from sameseed.frontend.chat.formats import ToolFormat

_ID_CHARACTERS = string.ascii_letters + string.digits


class ToolCall(Struct, frozen=True):
    index: int
    id: str
    name: str
    arguments: str  # JSON, as the model wrote it


class _WrittenCall(Struct):
    name: str
    arguments: Raw = Raw()
    parameters: Raw = Raw()

    def arguments_text(self) -> str | None:
        """The JSON of the arguments, unless they are not an object. Some models write it inside a string."""
        text = bytes(self.arguments or self.parameters).decode()
        if text.startswith('"'):
            text = msgspec.json.decode(text)
        if text in ("", "null"):
            return "{}"
        try:
            msgspec.json.decode(text, type=dict[str, Raw])
        except (msgspec.DecodeError, RecursionError):
            return None
        return text


class CallReader:
    """Splits streamed text into content and whole calls. Text that only looked like a call is content."""

    def __init__(
        self, tool_format: ToolFormat, names: Collection[str], request: Request, delivered: str
    ) -> None:
        """`delivered` is the text of `completion_token_ids`: it is parsed, but not returned again."""
        from transformers.utils.chat_parsing import ResponseParser  # slow to import

        self._format, self._names, self._request = tool_format, names, request
        self._parser = ResponseParser(_response_template(tool_format), prefix="")
        self._backlog = delivered
        self._delivered = len(delivered)
        self._fed = self._settled = 0  # characters
        self.count = 0

    @property
    def holding(self) -> bool:
        """Whether some text may yet turn out to be part of a call."""
        return self._settled < self._fed

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        text, self._backlog = self._backlog + text, ""
        self._fed += len(text)
        events = self._parser.feed(text) + (self._parser.finalize()[1] if last else [])
        content, calls = "", []
        for event in events:
            if event["type"] == "region_chunk" and event["field"] == "content":
                content += self._settle(event["text"])
            elif event["type"] == "region_close" and event["field"] == "calls":
                start, lead, body, end = event["value"]
                document = self._without_cut_marker(lead + body)
                found = self._read(document)
                if self._settled + len(start + document) > self._delivered:
                    calls += found
                new = self._settle(start + lead + body + end)
                content += "" if found else new
        return content, calls

    def _settle(self, text: str) -> str:
        """Mark the next stretch of text as parsed, and return the part that lies after `delivered`."""
        start, self._settled = self._settled, self._settled + len(text)
        return text[max(self._delivered - start, 0) :]

    def _without_cut_marker(self, body: str) -> str:
        """A call is complete at its last brace, even if the reply is cut inside the end marker."""
        document, brace, tail = body.rpartition("}")
        return document + brace if self._format.end.startswith(tail.strip()) else body.rstrip()

    def _read(self, document: str) -> list[ToolCall]:
        try:
            written: Any = msgspec.json.decode(document, type=_WrittenCall | list[_WrittenCall])
        except (msgspec.DecodeError, RecursionError):
            return []
        written = written if isinstance(written, list) else [written]
        calls = [
            (call.name, text) for call in filter(self._is_call, written) if (text := call.arguments_text())
        ]
        return [self._number(*call) for call in calls] if len(calls) == len(written) else []

    def _is_call(self, call: _WrittenCall) -> bool:
        # In a format with no start marker, an object with only a name may be an ordinary JSON answer.
        return call.name in self._names and bool(self._format.start or call.arguments or call.parameters)

    def _number(self, name: str, arguments: str) -> ToolCall:
        index, self.count = self.count, self.count + 1
        return ToolCall(index, self._make_id(index), name, arguments)

    def _make_id(self, index: int) -> str:
        number = seeds.derive(self._request.seed, self._request.prompt, index)
        base = len(_ID_CHARACTERS)
        digits = (_ID_CHARACTERS[number // base**place % base] for place in range(self._format.id_length))
        return self._format.id_prefix + "".join(digits)


@cache
def _response_template(tool_format: ToolFormat) -> Any:
    """The format as a template for transformers' parser. It keeps every character, markers included."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    verbatim = {"content": "text", "content_args": {"strip": False}, "repeats": True}
    calls = {
        "open_pattern": "(?P<lead>)(?P<end>)" + tool_format.start_pattern,  # empty, unless captured again
        "transform": ["{start}", "{lead}", "{content}", "{end}"],
    }
    if tool_format.end_pattern:
        calls["close_pattern"] = tool_format.end_pattern
    fields = {"content": verbatim, "calls": verbatim | calls}
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})
