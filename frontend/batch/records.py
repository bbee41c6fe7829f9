"""Splits a batch file into records, whatever its encoding, compression and JSON layout."""

import codecs
import gzip
import io
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from sameseed.core.errors import SetupError

CHUNK = 1 << 16
GZIP_MAGIC = b"\x1f\x8b"
# Stripped from records. Concatenated files have byte order marks inside, and DOS ends a file with Ctrl-Z.
PADDING = " \t\n\f\xa0\ufeff\x1a"
STRUCTURE = re.compile(r'\\[^\n]|["\[\]{},\n]')

# Undecodable bytes become a lone surrogate, so that only their own record fails.
MARK_UNREADABLE, UNREADABLE = "sameseed.mark", "\udcff"
codecs.register_error(MARK_UNREADABLE, lambda error: (UNREADABLE, getattr(error, "end", 0)))


@dataclass(frozen=True)
class Record:
    number: int  # counts records from 1, so it does not depend on the file's layout
    file_line: int  # the line of the file on which it starts
    text: str | None  # None if it is over the limit


Found = Iterator[tuple[int, str | None]]


class Records:
    """Can be iterated any number of times. `limit` is the most characters in a record, and bounds memory.

    A record is a line, an element of the one array that the file holds, or one of its indented objects.
    """

    def __init__(self, file: IO[bytes], limit: int, encoding: str | None = None) -> None:
        self._file, self._limit, self._encoding = file, limit, encoding
        self._nesting = self._find_nesting()

    def __iter__(self) -> Iterator[Record]:
        with text_of(self._file, self._encoding) as text:
            nesting, limit = self._nesting, self._limit
            found = _lines(text, limit) if nesting is None else _values(text, limit, nesting)
            filled = ((line, content) for line, content in found if content != "")
            for number, (line, content) in enumerate(filled, start=1):
                yield Record(number, line, content)

    def _find_nesting(self) -> int | None:
        """How many brackets are around the records, or None if they are lines."""
        with text_of(self._file, self._encoding) as text:
            opening = text.read(CHUNK).lstrip(PADDING).partition("\n")[0].rstrip()
        if not opening.startswith("[") and opening != "{":
            return None
        nesting = int(opening.startswith("["))
        try:
            with text_of(self._file, self._encoding) as text:
                deque(_values(text, self._limit, nesting), maxlen=0)
        except _Unbalanced as error:
            if opening == "[":
                raise SetupError(f"it opens a JSON array, whose brackets go wrong in {error}") from None
            return None  # it is JSON lines after all, and its first line is invalid
        return nesting


@contextmanager
def text_of(file: IO[bytes], encoding: str | None, newline: str | None = None) -> Iterator[IO[str]]:
    """The file from its start, which may be gzipped. Without an `encoding`, it is read as JSON is."""
    file.seek(0)
    is_gzip = file.read(2) == GZIP_MAGIC
    file.seek(0)
    data = gzip.GzipFile(fileobj=file, mode="rb") if is_gzip else file
    encoding = encoding or json.detect_encoding(data.read(4))
    data.seek(0)
    text = io.TextIOWrapper(data, encoding, MARK_UNREADABLE, newline)
    try:
        yield text
    finally:
        if not file.closed:
            text.detach()  # or it would close the file


def _lines(text: IO[str], limit: int) -> Found:
    for line, content in enumerate(iter(lambda: text.readline(limit + 1), ""), start=1):
        if content.endswith("\n") or len(content) <= limit:
            yield line, content.strip(PADDING).removesuffix(",")
            continue
        while content and not content.endswith("\n"):
            content = text.readline(CHUNK)
        yield line, None


class _Unbalanced(Exception):
    pass


def _values(text: IO[str], limit: int, nesting: int) -> Found:
    """Split on brackets and quotes alone, so that any other syntax error fails only its own record."""
    line = start = 1
    depth = size = 0
    pieces: list[str] = []
    has_closed = False
    for piece, mark in _pieces(text):
        change = (mark in ("[", "{")) - (mark in ("]", "}"))
        depth += change
        if depth < 0 or (depth < nesting and mark == "}") or (has_closed and piece.strip(PADDING)):
            raise _Unbalanced(f"line {line}")
        if mark == "]" and depth == nesting and pieces and pieces[0].lstrip(PADDING).startswith("{"):
            raise _Unbalanced(f"line {start}")
        is_outer_bracket = nesting and (mark, depth) in (("[", 1), ("]", 0))
        is_separator = is_outer_bracket or (mark == "," and depth == nesting)
        content = piece[:-1] if is_separator else piece
        if size or content.strip(PADDING):
            start = start if size else line
            if (size := size + len(content)) <= limit:
                pieces.append(content)
        if is_separator or (change < 0 and depth == nesting):
            yield start, "".join(pieces).strip(PADDING) if size <= limit else None
            pieces, size = [], 0
            has_closed = depth < nesting
        line += piece.endswith("\n")
    if depth or size:
        raise _Unbalanced(f"line {start if size else line}")


def _pieces(text: IO[str]) -> Iterator[tuple[str, str]]:
    """Yield (piece, its last mark), cutting after each line break and each unquoted bracket or comma."""
    in_string = False
    while chunk := text.read(CHUNK):
        if (len(chunk) - len(chunk.rstrip("\\"))) % 2:
            chunk += text.read(1)  # an escape stays whole
        start = 0
        for match in STRUCTURE.finditer(chunk):
            if (mark := match[0]) == '"':
                in_string = not in_string
            elif mark == "\n" or not (in_string or mark[0] == "\\"):
                yield chunk[start : match.end()], mark
                start, in_string = match.end(), False  # no string goes on past its line
        yield chunk[start:], ""
