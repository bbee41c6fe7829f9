"""The input of `sameseed detect`: replies as text or token ids, however an editor or shell saved them."""

import json
import re
import unicodedata
from typing import Literal

from sameseed.core.errors import RequestError
from sameseed.core.watermark.records import FoundReply, find_records

ReadAs = Literal["auto", "text", "ids"]

# A few invalid UTF-8 bytes are read as Windows-1252. More than this share means an encoding we do not guess.
MAX_STRAY_SHARE = 0.1
WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
IDS_FIELD = re.compile(r'"token_ids"\s*:\s*(\[[^\]]*\]?|\w*)')
FENCE_OR_COMMENT = re.compile(r"^[ \t]*(```|#|//).*", re.MULTILINE)
NUMBER = re.compile(r'[\["]*-?[0-9.]+[\]"]*|\[\]')
TOKEN_ID = re.compile(r'"?([0-9]{1,10})(\.0)?"?')


def read_replies(data: bytes, read_as: ReadAs, encoding: str | None) -> list[FoundReply]:
    text = re.sub(r"\r+\n|\r", "\n", _decode(data, encoding)).removesuffix("\x1a")
    text = re.sub(r"(?m)^\ufeff", "", text)  # files that were joined keep each one's byte order mark
    if not text.strip():
        raise RequestError("it is empty")
    records = [] if read_as == "text" else find_records(FENCE_OR_COMMENT.sub("", text))
    if not records:
        return [FoundReply({}, _one_reply(text, read_as))]
    return [FoundReply(record.place, _reply_of(record, read_as)) for record in records]


def _one_reply(text: str, read_as: ReadAs) -> str | list[int]:
    """Text, or ids: as separated numbers, a JSON array, or a `token_ids` field anywhere in the text."""
    if read_as != "text":
        fields = IDS_FIELD.findall(text)
        if len(fields) > 1:
            raise RequestError(f"it has {len(fields)} token_ids fields; give each reply a line of JSONL")
        items = _items(fields[0] if fields else text)
        # A damaged list of ids must be refused. Scored as text, it would pass for unmarked.
        if fields or read_as == "ids" or 2 * sum(bool(NUMBER.fullmatch(item)) for item in items) > len(items):
            return [_token_id(item) for item in items or [""]]
    return _tidy(text)


def _reply_of(record: FoundReply, read_as: ReadAs) -> str | list[int] | None:
    try:
        if isinstance(record.reply, list):
            return [_token_id(str(item)) for item in record.reply]
        if record.reply is not None and read_as == "ids":
            raise RequestError("it has text, but no token_ids")
    except RequestError as error:
        raise RequestError(f"line {record.place.get('line', 1)}: {error}") from None
    return record.reply and _tidy(record.reply)


def _tidy(text: str) -> str:
    # Editors and web pages add decomposed accents, no-break spaces and trailing whitespace. Models rarely do.
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").rstrip()


def _decode(data: bytes, encoding: str | None) -> str:
    found = encoding or _unicode_form(data)
    try:
        if encoding or not found.startswith("utf-8"):
            return data.decode(found)
    except (LookupError, UnicodeError) as error:
        raise RequestError(f"it cannot be read as {found}: {error}") from None
    text = data.decode(errors="surrogateescape")
    if "\0" in text or len(re.findall("[\udc80-\udcff]", text)) > MAX_STRAY_SHARE * len(text):
        raise RequestError("it is not Unicode text; if it is in another encoding, give --encoding")
    return text.translate(WINDOWS_1252)


def _unicode_form(data: bytes) -> str:
    found = json.detect_encoding(data)
    # That reads only the first bytes, so it misses UTF-16 that has no BOM and starts outside ASCII.
    # Such text has a zero byte in each ASCII character, always on the same side.
    first_halves, second_halves = data[0::2].count(0), data[1::2].count(0)
    if found == "utf-8" and abs(first_halves - second_halves) > len(data) // 8:
        return "utf-16-be" if first_halves > second_halves else "utf-16-le"
    return found


def _items(text: str) -> list[str]:
    text = FENCE_OR_COMMENT.sub("", text).strip()
    if text.startswith("[") and text.endswith("]") and text[1:-1].strip():
        text = text[1:-1]
    return re.findall(r"[^\s,;]+", text)


def _token_id(item: str) -> int:
    match = TOKEN_ID.fullmatch(item)
    if match is None:
        raise RequestError(f"{item!r:.40} is not a token id; if this is text, give --read-as text")
    return int(match[1])
