"""JSON on the wire: splits a body into unparsed fields, bounds their cost, and encodes responses."""

import codecs
import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from sameseed.core.errors import RequestError

Json = dict[str, Any]
_Path = tuple[str | int, ...]

_MAX_FIELDS = 256
_MAX_INNER_PARTS = 1 << 20
_HUGE_BYTES = 3 << 20  # above this, making a Python object for each value may hold the GIL for seconds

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
    if len(document) > _HUGE_BYTES:
        is_quote, depths = _outline(bytes(document))
        _check_field_count(int(np.sum(is_quote & (depths == 1))) // 4, name)  # at most 4 quotes each
    try:
        values = _split(document)
    except msgspec.ValidationError:
        raise RequestError(f"{name or 'The body'} must be a JSON object.", name) from None
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _malformed(bytes(document), error) from None
    _check_field_count(len(values), name)
    return {key: value for key, value in values.items() if len(value) != 4 or bytes(value) != b"null"}


def check_structure(document: bytes, name: str, max_depth: int, max_parts: int) -> None:
    """Refuse a field, well-formed but unparsed, that is too deep or too costly to parse."""
    if len(document) < max_parts and document.count(b"[") + document.count(b"{") < max_depth:
        return
    depths = _outline(document)[1]
    if len(depths) // 2 > max_parts:
        problem = f"holds more than {max_parts} strings, arrays and objects, which max_body_bytes limits"
        raise RequestError(f"{excerpt(name)} {problem}.", name[:80])
    if depths.max(initial=0) >= max_depth:
        raise RequestError(f"{excerpt(name)} nests the body deeper than {max_depth} levels.", name[:80])


def check_inner_json(texts: Collection[str], name: str) -> None:
    """Refuse JSON inside strings, which `check_structure` does not see, if it is too costly to parse."""
    if sum(text.count("[") + text.count("{") for text in texts) > _MAX_INNER_PARTS:
        raise RequestError(
            f"{name} holds JSON text with more than {_MAX_INNER_PARTS} arrays and objects.", name
        )


def _outline(document: bytes) -> tuple[NDArray[np.bool_], NDArray[np.int32]]:
    """For each string delimiter and each bracket outside strings: is it a quote, and the depth after it."""
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    kept = is_quote | ~np.logical_xor.accumulate(is_quote)
    return is_quote[kept], np.cumsum(_DEPTH_CHANGE[marks[kept]], dtype=np.int32)


def _check_field_count(count: int, name: str | None) -> None:
    if count > _MAX_FIELDS:
        raise RequestError(f"{name or 'The body'} has more than {_MAX_FIELDS} fields.", name)


def excerpt(text: str, length: int = 80) -> str:
    """A client's text, quoted in ASCII and cut short, to go in an error."""
    return json.dumps(text if len(text) <= length else text[:length] + "...")


def _malformed(document: bytes, error: Exception) -> RequestError:
    # Common encoders write NaN or a lone surrogate. Python's lenient parser can find the field at fault.
    found = None
    if len(document) < _HUGE_BYTES and _LENIENT_JSON.search(document):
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
