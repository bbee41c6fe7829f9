"""Parses a record, which is an OpenAI batch line or a bare request body, into a request."""

from dataclasses import dataclass, field
from http import HTTPStatus
from typing import TypeVar

import msgspec
from msgspec import Raw

from sameseed.core.errors import RequestError
from sameseed.frontend.batch.records import Record
from sameseed.frontend.body import wire
from sameseed.frontend.body.hints import did_you_mean

T = TypeVar("T")

ENVELOPE = ("custom_id", "method", "url", "body")
ENVELOPE_CHARACTERS = 4096  # how far a line may exceed max_body_bytes, for those fields
URL_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}


@dataclass
class Line:
    """One request of the input file. If `refusal` is set, it is invalid and is not sent."""

    number: int
    file_line: int
    custom_id: str | int
    url: str = ""
    body: bytes = field(default=b"", repr=False)
    refusal: RequestError | None = None
    unit: str = "Line"  # what `file_line` counts, for error messages


def default_id(number: int) -> str:
    return f"line-{number}"


def read_line(record: Record) -> Line:
    line = Line(record.number, record.file_line, default_id(record.number))
    try:
        fields = wire.split_object(bytes_of(record))
        line.custom_id = _take(fields, "custom_id", str | int, line.custom_id)
        line.url, line.body = _request(fields)
    except RequestError as error:
        line.refusal = error
    return line


def bytes_of(record: Record) -> bytes:
    if record.text is None:
        message = "The line is too long: it is over max_body_bytes."
        raise RequestError(message, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    try:
        return record.text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"Character {error.start + 1} is not Unicode. Save the file as UTF-8, or give --encoding."
        ) from None


def _request(fields: dict[str, Raw]) -> tuple[str, bytes]:
    if (method := _take(fields, "method", str, "POST")).upper() != "POST":
        raise RequestError(f"method must be POST, not {wire.excerpt(method)}.", "method")
    url = _take(fields, "url", str, "")
    if (body := fields.pop("body", None)) is None:
        return url or _implied_url(fields), msgspec.json.encode(fields)
    for name in fields:
        hint = did_you_mean(name, ENVELOPE) or "Settings go inside body."
        raise RequestError(f"Unknown field {wire.excerpt(name)} beside body. {hint}", name[:80])
    return url or _implied_url(wire.split_object(body, "body")), bytes(body)


def _implied_url(body: dict[str, Raw]) -> str:
    for name, url in URL_BY_FIELD.items():
        if name in body:
            return url
    raise RequestError("The line needs messages, prompt or input, or else a url and a body.")


def _take(fields: dict[str, Raw], name: str, kind: object, default: T) -> T:
    if name not in fields:
        return default
    try:
        value: T = msgspec.json.decode(fields.pop(name), type=kind)
    except (msgspec.DecodeError, UnicodeError):
        raise RequestError(f"{name} must be a string.", name) from None
    return value
