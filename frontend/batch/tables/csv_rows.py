"""Splits CSV text into rows of cells."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Generator, Iterator
from typing import IO, NamedTuple

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.records import PADDING, UNREADABLE, text_of

MAX_ROW_CHARACTERS = 1 << 25  # bounds the memory that a quote takes if it never closes
NO_SEPARATOR = "\udcfe"  # for a table of one column. No decoded text holds a lone surrogate.


class BrokenRow(SetupError):
    """Where this row ends cannot be told, so the rows after it cannot be found."""


class CsvRow(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    follows_an_empty_row: bool


class CsvText(NamedTuple):
    file: IO[bytes]
    encoding: str | None
    first_line: int = 1  # the lines above it are not parsed
    has_quotes: bool = True  # if not, a quote is a character like any other

    def rows(self, separator: str, skips_spaces: bool) -> Generator[CsvRow, None, None]:
        """The rows that hold anything. `skips_spaces` drops the spaces that follow a separator."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        with text_of(self.file, self.encoding or "utf-8", newline="") as text:
            lines = _Lines(text, self.encoding)
            deque(itertools.islice(lines, self.first_line - 1), maxlen=0)
            was_empty = False
            reader = csv.reader(
                lines,
                delimiter=separator,
                quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
                skipinitialspace=skips_spaces,
                strict=True,
            )
            while True:
                start = lines.begin_row()
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error:
                    if lines.number > start:
                        raise BrokenRow(_unclosed(start)) from None
                    cells = list(_with_stray_quotes(lines.latest.rstrip("\r\n"), separator, skips_spaces))
                is_empty = not any(cell.strip(PADDING + "\r") for cell in cells)
                if not is_empty:
                    yield CsvRow(start, cells, was_empty)
                was_empty = is_empty


class _Lines:
    def __init__(self, text: IO[str], encoding: str | None) -> None:
        self._text, self._encoding = text, encoding
        self.number, self.latest = 0, ""
        self._row_start = self._row_size = 0

    def begin_row(self) -> int:
        self._row_start, self._row_size = self.number + 1, 0
        return self._row_start

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._text.readline(MAX_ROW_CHARACTERS + 1)
        self.number += 1
        self._row_size += len(line)
        if UNREADABLE in line or (self.number == 1 and "\0" in line):  # UTF-16 has a zero in each letter
            raise SetupError(
                f"line {self.number} is not {self._encoding or 'UTF-8'}. Name its encoding, as in "
                "--encoding cp1252 for Excel's Western CSV or --encoding utf-16 for its Unicode Text"
            )
        if self._row_size > MAX_ROW_CHARACTERS:
            size = f"over {MAX_ROW_CHARACTERS:,} characters"
            raise BrokenRow(f"the row in line {self._row_start} has {size}. A quote in it may not be closed")
        if not line:
            raise StopIteration
        self.latest = line.removeprefix("\ufeff") if self.number == self._row_start else line
        return self.latest


def _with_stray_quotes(line: str, separator: str, skips_spaces: bool) -> Iterator[str]:
    """Split a line with a cell such as `"Great" film`. `csv` would refuse it, or else drop those quotes."""
    mark, spaces = re.escape(separator), " *" if skips_spaces else ""
    cell = rf'{spaces}(?:"(?P<quoted>(?:[^"]|"")*+)" *?|(?P<plain>[^{mark}]*)){mark}'
    for match in re.finditer(cell, line + separator):
        yield match["plain"] if match["quoted"] is None else match["quoted"].replace('""', '"')


def _unclosed(line: int) -> str:
    return (
        f"a quoted cell of the row in line {line} is not closed. "
        'A quote inside such a cell is written "". If the file quotes no cells, give --no-quotes'
    )
