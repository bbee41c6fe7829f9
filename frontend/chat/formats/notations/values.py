"""Reads the values of JSON, of Python and of Gemma, and gives them the types that a schema wants."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress

import msgspec

from sameseed.frontend.chat.formats.notations.base import dump, dump_members
from sameseed.frontend.chat.formats.source import Malformed, Source, Unfinished, loosely

GEMMA_QUOTE = '<|"|>'
BARE_KEY = r"""[^\s:=,'"<(){}\[\]]([^\n:=,'"<(){}\[\]]*[^\s:=,'"<(){}\[\]])?"""
MAX_DEPTH = 64

_CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_QUOTED = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|.)|["\x00-\x1f]', re.DOTALL)
_KINDS = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def read_value(source: Source, depth: int = 0) -> str:
    """The next value, as JSON."""
    if depth > MAX_DEPTH:
        raise Malformed
    if (text := _read_string(source)) is not None:
        return dump(text)
    if source.accept("{"):
        return dump_members(read_members(source, ":", "}", depth))
    if source.accept("["):
        items: list[str] = []
        _read_items(source, "]", lambda: items.append(read_value(source, depth + 1)))
        return f"[{', '.join(items)}]"
    word = source.word(r"[\w.+-]+")
    if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
        raise Malformed
    return _CONSTANTS.get(word, word)


def read_members(source: Source, sign: str, closing: str, depth: int = 0) -> dict[str, str]:
    """The keys and values that follow an opening bracket. A key may lack its quotes."""
    members = {}

    def read_member() -> None:
        if (key := _read_string(source)) is None:
            key = source.word(r"[^\n:=,(){}\[\]]+").rstrip()
        source.expect(sign)
        members[key] = read_value(source, depth + 1)

    _read_items(source, closing, read_member)
    return members


def from_text(text: str, kinds: Collection[str]) -> str:
    """The JSON of a value that was written without quotes. It is a string unless `kinds` allows better."""
    if "string" not in kinds or text == text.strip():
        with suppress(Malformed, Unfinished):
            value = read_value(source := Source(text, ended=True))
            fits = "string" not in kinds or _kind(value) in {*kinds} - {"string"}
            if fits and not text[source.position :].strip():
                return value
    return dump(text)


def retyped(value: str, kinds: Collection[str]) -> str:
    """Mends a number that the model put in quotes, or a string of digits that it did not."""
    kind = _kind(value)
    if kind == "string" and kind not in kinds:
        return from_text(msgspec.json.decode(value), kinds)
    if kind in ("integer", "number") and kind not in kinds and "string" in kinds:
        return dump(value)
    return value


def _kind(value: str) -> str:
    return _KINDS.get(value[0]) or ("integer" if value.lstrip("-").isdigit() else "number")


def _read_items(source: Source, closing: str, read_item: Callable[[], None]) -> None:
    while not source.accept(closing):
        read_item()
        if not source.accept(","):
            source.expect(closing)
            return


def _read_string(source: Source) -> str | None:
    if source.accept(GEMMA_QUOTE):
        return source.until(loosely(GEMMA_QUOTE))
    if (quoted := source.take_if(_QUOTED)) is None:
        return None
    try:
        return msgspec.json.decode(f'"{_ESCAPE.sub(_as_in_json, quoted[1:-1])}"', type=str)
    except (msgspec.DecodeError, UnicodeError):
        raise Malformed from None


def _as_in_json(match: re.Match[str]) -> str:
    """One of Python's escapes, or a character that JSON must escape."""
    found = match[0]
    if len(found) > 2 and found[1] != "u":
        return dump(chr(int(found[2:], 16)))[1:-1]
    if len(found) > 2 or (len(found) == 2 and found[1] in '"\\/bfnrt'):
        return found
    return "'" if found == "\\'" else dump(found)[1:-1]
