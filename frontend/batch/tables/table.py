"""What every format of table offers, and how its columns are named."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from sameseed.core.errors import RequestError, SetupError
from sameseed.frontend.body.hints import did_you_mean

T = TypeVar("T")

# The most rows that are in memory together, and roughly the most bytes.
BATCH_ROWS, BATCH_BYTES = 1024, 4 << 20
COLUMNS_SHOWN = 100
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods")


class Row(NamedTuple):
    place: int  # where it starts, in the table's `unit`
    cells: dict[int, Any]  # by the column's index
    problem: RequestError | None = None


class Table(ABC):
    """It can be read any number of times. `rows` and `batches` give the same rows in the same order."""

    schema: pa.Schema
    unit = "Line"
    separator = ","  # of a CSV that is written from it
    remark = ""  # what the user should know of how it was read
    advice = ""  # what to try if a column seems to be missing

    @abstractmethod
    def rows(self, columns: Collection[int]) -> Iterator[Row]:
        """Only these columns, as Python values."""

    @abstractmethod
    def batches(self) -> Iterator[pa.RecordBatch]:
        """All columns, as they are stored."""

    def find(self, name: str) -> int | None:
        """The column with this very name, or else the one that differs only in case and spaces."""
        names = self.schema.names
        found = [index for index, each in enumerate(names) if each == name]
        found = found or [index for index, each in enumerate(names) if folded(each) == folded(name)]
        if len(found) > 1:
            raise SetupError(f"its columns {found[0] + 1} and {found[1] + 1} are both {name!r}. Rename one")
        return found[0] if found else None

    def require(self, name: str, flag: str, advice: str = "") -> int:
        if (index := self.find(name)) is None:
            hint = did_you_mean(name, self.schema.names)
            raise self.lacks(f"it has no column {name[:80]!r}, which {flag} names. {hint}".rstrip(), advice)
        return index

    def lacks(self, problem: str, advice: str) -> SetupError:
        names = self.schema.names
        listed = ", ".join(repr(name[:80]) for name in names[:COLUMNS_SHOWN])
        more = f" and {len(names) - COLUMNS_SHOWN:,} more" if len(names) > COLUMNS_SHOWN else ""
        return SetupError(f"{problem} Its columns are {listed}{more}. {self.advice or advice}")


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def in_batches(rows: Iterable[T], size_of: Callable[[T], int]) -> Iterator[Sequence[T]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += size_of(row)
        if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
