"""JSON as it travels: a body split into its fields without parsing them, and replies encoded safely."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from sameseed.protocol.errors import RequestError

Json = dict[str, Any]
_Path = tuple[str | int, ...]

_MAX_FIELDS = 256
_MAX_LENIENT_BYTES = 2 << 20  # reading more in Python, only to word an error, would take seconds

_split = msgspec.json.Decoder(dict[str, Raw]).decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_LENIENT_JSON = re.compile(rb"NaN|Infinity|\\u[dD]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_BREAKS = [(char.encode(), f"\\u{ord(char):04x}".encode()) for char in "\u2028\u2029\u0085"]


def encode(value: Any) -> bytes:
    """One line of JSON, also for clients that split lines on Unicode's other line breaks."""
    line = msgspec.json.encode(value)
    if not line.isascii():
        for char, escape in _LINE_BREAKS:
            line = line.replace(char, escape)
    return line


def event(value: Any, name: str | None = None) -> bytes:
    """One server-sent event."""
    heading = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (heading, encode(value))


def split_object(document: bytes | Raw, name: str | None = None) -> dict[str, Raw]:
    """The still unparsed values of a JSON object: the body, or its field `name`. `null` means absent."""
    if isinstance(document, bytes):
        document = document.removeprefix(codecs.BOM_UTF8)
    try:
        values = _split(document)
    except msgspec.ValidationError:
        raise RequestError(f"{name or 'The body'} must be a JSON object.", name) from None
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _malformed(bytes(document), error) from None
    if len(values) > _MAX_FIELDS:
        raise RequestError(f"{name or 'The body'} has more than {_MAX_FIELDS} fields.", name)
    return {key: value for key, value in values.items() if len(value) != 4 or bytes(value) != b"null"}


def check_structure(document: bytes, name: str, max_depth: int, max_containers: int) -> None:
    """Refuse a field, well-formed but unparsed, that is too deep or too costly to parse."""
    if 1 + document.count(b"[") + document.count(b"{") <= min(max_depth, max_containers):
        return
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    brackets = marks[~np.logical_xor.accumulate(marks == ord('"')) & (marks != ord('"'))]
    if len(brackets) // 2 > max_containers:
        raise RequestError(f"{excerpt(name)} holds more than {max_containers} arrays and objects.", name[:80])
    if 1 + np.cumsum(_DEPTH_CHANGE[brackets]).max(initial=0) > max_depth:
        raise RequestError(f"{excerpt(name)} nests the body deeper than {max_depth} levels.", name[:80])


def excerpt(text: str, length: int = 80) -> str:
    """A client's text, quoted in ASCII and cut short, to go in an error."""
    return json.dumps(text if len(text) <= length else text[:length] + "...")


def _malformed(document: bytes, error: Exception) -> RequestError:
    # Common encoders write NaN, or half of an emoji. Their users deserve the field's name.
    found = None
    if len(document) < _MAX_LENIENT_BYTES and _LENIENT_JSON.search(document):
        with suppress(ValueError, RecursionError):
            found = next(_unreadable(json.loads(document)), None)
    match found:
        case ((str(name), *keys), problem) if name.isidentifier():
            where = "".join(f"[{key if isinstance(key, int) else excerpt(key)}]" for key in keys[:8])
            return RequestError(f"{name[:80]}{where} {problem}.", name[:80])
    return RequestError(f"The body is not valid JSON in UTF-8: {error}")


def _unreadable(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, str]]:
    if isinstance(value, float) and not math.isfinite(value):
        yield path, "must be a finite number"
    elif isinstance(value, str) and _SURROGATE.search(value):
        yield path, "holds half of a surrogate pair, which is not text"
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unreadable(item, (*path, key))
