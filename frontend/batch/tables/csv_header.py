"""Finds a CSV's separator and its header, by the names of the columns that the job needs."""

import itertools
import math
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.batch.tables.csv_rows import NO_SEPARATOR, BrokenRow, CsvRow, CsvText
from sameseed.frontend.batch.tables.table import folded

SEPARATORS = ",;\t"
SAMPLE_ROWS = 50


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    skips_spaces: bool
    names: list[str]
    is_below_a_title: bool
    advice: str  # the flag to try if it lacks a name


@dataclass(frozen=True)
class _Candidate:
    """One of the first rows, split at one of the separators."""

    line: int
    separator: str
    width: int
    matches: int  # how many of the wanted names it has
    heads_a_table: bool  # it names several columns, and most rows below have as many
    may_be_data: bool  # a row above it could be the header

    @property
    def rank(self) -> tuple[bool, int, bool, int]:
        return not self.may_be_data, self.matches, self.heads_a_table, -self.line


def find_header(text: CsvText, wanted: Collection[str], options: InputOptions) -> Header:
    """If no row has the `wanted` names, this is the likeliest header, whose names an error can list."""
    separators = options.delimiter or SEPARATORS
    found = [
        candidate
        for separator in separators
        for candidate in _candidates(_sample(text, separator), separator, set(map(folded, wanted)))
        if options.header_line in (None, candidate.line)
    ]
    if not found:
        _first_row(text, separators[0], skips_spaces=True)  # it may be broken, which the sample hides
        raise SetupError(
            f"line {options.header_line} holds no header" if options.header_line else "it is empty"
        )
    best = _choose(_doubting_lone_cells(found))
    separator = best.separator if options.delimiter or best.width > 1 else NO_SEPARATOR
    text = text._replace(first_line=best.line)
    skips_spaces = _has_spaces_after(separator, text)
    names = _first_row(text, separator, skips_spaces)
    is_below_a_title = any(each.line < best.line for each in found)
    return Header(best.line, separator, skips_spaces, names, is_below_a_title, _advice(best, found, names))


def _doubting_lone_cells(found: list[_Candidate]) -> list[_Candidate]:
    """Below a table's header, a line with one cell may be a short row, or a line within a quoted cell."""
    top = min((each.line for each in found if each.heads_a_table), default=math.inf)
    return [
        replace(each, may_be_data=True) if each.width == 1 and each.line > top else each for each in found
    ]


def _choose(found: list[_Candidate]) -> _Candidate:
    best = max(found, key=lambda each: (each.rank, each.width))
    rivals = [each.separator for each in found if each.rank == best.rank and each.width > 1]
    if best.matches and len(rivals) > 1:
        choices = " or ".join("tab" if each == "\t" else repr(each) for each in rivals)
        raise SetupError(f"its header in line {best.line} splits in several ways. Give --separator {choices}")
    return best


def _has_spaces_after(separator: str, text: CsvText) -> bool:
    """Whether the header and most rows are written as `a, b`. If not, leading spaces belong to their cell."""
    names = _first_row(text, separator, skips_spaces=False)[1:]
    if not (names and all(name.startswith(" ") for name in names)):
        return False
    cells = [
        cell for row in _sample(text, separator, skips_spaces=False)[1:] for cell in row.cells[1:2] if cell
    ]
    return 2 * sum(cell.startswith(" ") for cell in cells) > len(cells) or not cells


def _advice(best: _Candidate, found: list[_Candidate], names: list[str]) -> str:
    if better := next((each for each in found if each.matches > best.matches), None):
        return f"If the header is in line {better.line}, give --header-line {better.line}"
    if any(mark in name for name in names for mark in SEPARATORS + "|"):
        return "If they are split wrongly, give --separator"
    return f"They are from line {best.line}. For another header, give --header-line" if best.line > 1 else ""


def _candidates(sample: list[CsvRow], separator: str, wanted: set[str]) -> Iterator[_Candidate]:
    filled = [sum(map(bool, row.cells)) for row in sample]
    widths = [len(row.cells) for row in sample]
    for index, (row, width) in enumerate(zip(sample, widths, strict=True)):
        below = widths[index + 1 :]
        has_its_like_above = any(
            widths[each] == width and filled[each] >= filled[index] for each in range(index)
        )
        # An empty row sets a table apart from the notes above it, unless the next row follows one too.
        gaps = [each.follows_an_empty_row for each in sample[index : index + 2]]
        yield _Candidate(
            row.line,
            separator,
            width,
            matches=len(wanted.intersection(map(folded, row.cells))),
            heads_a_table=filled[index] > 1 and 2 * below.count(width) > len(below),
            may_be_data=width > 1 and has_its_like_above and gaps != [True, False],
        )


def _sample(text: CsvText, separator: str, skips_spaces: bool = True) -> list[CsvRow]:
    sample: list[CsvRow] = []
    # Under a wrong separator, quotes can go wrong. Under the right one, reading the rows reports it.
    with suppress(BrokenRow), closing(text.rows(separator, skips_spaces)) as rows:
        sample.extend(itertools.islice(rows, SAMPLE_ROWS))
    return sample


def _first_row(text: CsvText, separator: str, skips_spaces: bool) -> list[str]:
    with closing(text.rows(separator, skips_spaces)) as rows:
        return next((row.cells for row in rows), [])
