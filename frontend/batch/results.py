"""The lines of an output file: OpenAI's batch results."""

from dataclasses import dataclass
from enum import IntEnum
from http import HTTPStatus

import msgspec
from msgspec import Raw, Struct

from sameseed.core.errors import RequestError
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.body import wire
from sameseed.frontend.dialects.base import error_body
from sameseed.frontend.service.exchange import Notices

ID_PREFIX = "batch_req_"


class Outcome(IntEnum):
    MISSING = 0
    SERVER_ERROR = 1  # a 5xx, which the next run retries
    CLIENT_ERROR = 2  # a 4xx, which is final
    SUCCEEDED = 3

    @classmethod
    def of(cls, status: int) -> "Outcome":
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return cls.SERVER_ERROR
        return cls.SUCCEEDED if status == HTTPStatus.OK else cls.CLIENT_ERROR


@dataclass(frozen=True)
class Result:
    number: int
    outcome: Outcome
    data: bytes  # the whole line
    reply_tokens: int = 0
    fingerprint: str | None = None  # an error has none
    message: str = ""


def make_result(
    line: Line, status: int, body: bytes, request_id: str | None = None, notices: Notices | None = None
) -> Result:
    response: wire.Json = {
        "status_code": status,
        "request_id": request_id,
        "body": Raw(body),
        **(notices or {}),
    }
    error = None if status == HTTPStatus.OK else _error(line, body)
    result = {"id": f"{ID_PREFIX}{line.number}", "custom_id": line.custom_id, "response": response}
    data = wire.encode(result | {"error": error}) + b"\n"
    if error:
        return Result(line.number, Outcome.of(status), data, message=error["message"])
    return Result(line.number, Outcome.SUCCEEDED, data, *_read_reply(body))


def failure(line: Line, error: RequestError) -> Result:
    return make_result(line, error.status, wire.encode(error_body(error)))


def read_result(data: bytes) -> Result | None:
    """None for a line that is not a whole result, such as one cut short by a crash."""
    try:
        written = _read_written(data)
        number = int(written.id.removeprefix(ID_PREFIX))
    except (ValueError, RecursionError):
        return None
    return Result(number, Outcome.of(written.response.status_code), data, *_read_reply(written.response.body))


def _error(line: Line, body: bytes) -> wire.Json:
    error = msgspec.json.decode(body)["error"]
    message = f"{line.unit} {line.file_line}: {error['message']}"
    return {"code": error["code"] or error["type"], "message": message, "line": line.file_line}


def _read_reply(body: bytes | Raw) -> tuple[int, str | None]:
    """A body's reply tokens and its `system_fingerprint`."""
    try:
        replies = _decode_replies(body)
    except msgspec.DecodeError:  # the user has removed or rewritten the body
        return 0, None
    tokens, fingerprint = 0, None
    for each in replies if isinstance(replies, list) else [replies]:
        tokens += each.usage.completion_tokens + each.usage.output_tokens + each.meta_info.completion_tokens
        fingerprint = each.system_fingerprint or each.meta_info.system_fingerprint
    return tokens, fingerprint


class _Response(Struct):
    status_code: int
    body: Raw = msgspec.field(default_factory=Raw)


class _WrittenResult(Struct):
    id: str
    response: _Response


class _Usage(Struct, frozen=True):
    completion_tokens: int = 0
    output_tokens: int = 0


class _MetaInfo(Struct, frozen=True):
    completion_tokens: int = 0
    system_fingerprint: str | None = None


class _Reply(Struct):
    """OpenAI's routes fill in the first two, and SGLang's the last."""

    usage: _Usage = _Usage()
    system_fingerprint: str | None = None
    meta_info: _MetaInfo = _MetaInfo()


_read_written = msgspec.json.Decoder(_WrittenResult).decode
_decode_replies = msgspec.json.Decoder(_Reply | list[_Reply]).decode
