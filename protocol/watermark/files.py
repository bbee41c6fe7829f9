"""Recover a reply from a file, as editors and shells on any system save it."""

import json
import re
import unicodedata
from typing import Literal

from sameseed.protocol.errors import RequestError

# Windows-1252 shows as a few bytes that are not UTF-8. Many mean some other encoding, which we do not guess.
MAX_STRAY_SHARE = 0.1
WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
ONLY_NUMBERS = re.compile(r"[\s0-9,;.\[\]\"-]*")
SEPARATORS = re.compile(r"[\s,;]+")


def read_reply(data: bytes, read_as: Literal["auto", "text", "ids"], encoding: str | None) -> str | list[int]:
    """Text, or ids: as separated numbers, a JSON array, or a JSON object with `token_ids`."""
    text = _decode(data, encoding).removeprefix("\ufeff")
    if not text.strip():
        raise RequestError("it is empty")
    if read_as != "text":
        if (ids := _token_ids_field(text)) is not None:
            return ids
        if read_as == "ids" or ONLY_NUMBERS.fullmatch(text):
            return _numbers(text)
    # Models write composed characters and bare line feeds, and it is the editor that adds a last one.
    return unicodedata.normalize("NFC", re.sub(r"\r+\n|\r", "\n", text)).rstrip("\n\x1a")


def _decode(data: bytes, encoding: str | None) -> str:
    found = encoding or _unicode_form(data)
    try:
        if encoding or not found.startswith("utf-8"):
            return data.decode(found)
    except (LookupError, UnicodeError) as error:
        raise RequestError(f"it cannot be read as {found}: {error}") from None
    text = data.decode(errors="surrogateescape")
    if "\0" in text or len(re.findall("[\udc80-\udcff]", text)) > MAX_STRAY_SHARE * len(text):
        raise RequestError("it is not Unicode text; name its encoding with --encoding")
    return text.translate(WINDOWS_1252)


def _unicode_form(data: bytes) -> str:
    found = json.detect_encoding(data)
    # That goes by the first characters only. UTF-16 with no mark has zero bytes beside any ASCII further on.
    first_halves, second_halves = data[0::2].count(0), data[1::2].count(0)
    if found == "utf-8" and abs(first_halves - second_halves) > len(data) // 8:
        return "utf-16-be" if first_halves > second_halves else "utf-16-le"
    return found


def _token_ids_field(text: str) -> list[int] | None:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(content, dict) or "token_ids" not in content:
        return None
    if not isinstance(content["token_ids"], list) or not content["token_ids"]:
        raise RequestError("its token_ids must be a list of ids")
    return content["token_ids"]


def _numbers(text: str) -> list[int]:
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    items = [item.strip('"') for item in SEPARATORS.split(text) if item]
    for item in items or [""]:
        if not re.fullmatch("[0-9]{1,10}", item):
            raise RequestError(f"{item!r:.40} is not a token id; for text, give --read-as text")
    return list(map(int, items))
