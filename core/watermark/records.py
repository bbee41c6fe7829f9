"""Find the replies in JSON or JSONL: a batch's output, saved responses of any route, or plain records."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sameseed.core.errors import RequestError

IDS_FIELDS = ("token_ids", "output_ids")
TEXT_FIELDS = ("text", "content", "text_output", "response")
# The fields under which the routes and batch files nest a reply.
_WRAPPERS = ("response", "body", "message", "output", "content")
_NOT_JSON = object()


@dataclass(frozen=True)
class FoundReply:
    place: dict[str, Any]  # in the file: its line or item, and any custom_id or choice
    reply: str | list[Any] | None  # text or ids; None if there is neither, as on a batch's failed line


def find_records(text: str) -> list[FoundReply]:
    """Empty if `text` is not a file of replies. It may then be one reply that is itself JSON."""
    if (whole := _parse(text)) is not _NOT_JSON:
        if isinstance(whole, list):
            records = [each for index, item in enumerate(whole) for each in _records(item, {"item": index})]
        else:
            records = _records(whole, {})
        return records if any(record.reply is not None for record in records) else []

    # Not splitlines: it also splits at U+2028, which a JSON string may hold as it is.
    written = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    lines = {number: _parse(line) for number, line in written.items()}
    damaged = [number for number, value in lines.items() if not isinstance(value, dict | list | str)]
    mostly_objects = 2 * sum(line.lstrip().startswith("{") for line in written.values()) > len(written)
    if not lines or (damaged and not (mostly_objects and any(_replies(list(lines.values()))))):
        return []
    if damaged:
        raise RequestError(f"line {damaged[0]} is not a JSON record; if this is text, give --read-as text")
    records = [record for number, value in lines.items() for record in _records(value, {"line": number})]
    if all(record.reply is None for record in records):
        fields = ", ".join(IDS_FIELDS + TEXT_FIELDS)
        raise RequestError(f"no line has any of the fields {fields}; if this is text, give --read-as text")
    return records


def _parse(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return _NOT_JSON


def _records(value: Any, place: dict[str, Any]) -> list[FoundReply]:
    if isinstance(value, dict) and "custom_id" in value:
        place = place | {"custom_id": value["custom_id"]}
    is_bare = "line" in place and (isinstance(value, str) or _is_numbers(value))
    replies = [value] if is_bare else list(_replies(value))
    if len(replies) < 2:
        return [FoundReply(place, replies[0] if replies else None)]
    return [FoundReply(place | {"choice": index}, reply) for index, reply in enumerate(replies)]


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, int | float) for item in value)


def _replies(value: Any) -> Iterator[str | list[Any] | None]:
    if isinstance(value, list):
        for item in value:
            yield from _replies(item)
    elif isinstance(value, dict):
        ids = [value[name] for name in IDS_FIELDS if isinstance(value.get(name), list)]
        texts = [value[name] for name in TEXT_FIELDS if isinstance(value.get(name), str)]
        if ids or texts:
            yield (ids or texts)[0]  # ids first: text loses some of the evidence
        elif isinstance(choices := value.get("choices"), list):
            # A choice without text, such as a tool call, keeps its place in the numbering.
            yield from (next(_replies(choice), None) for choice in choices)
        else:
            yield from _replies([value.get(name) for name in _WRAPPERS])
