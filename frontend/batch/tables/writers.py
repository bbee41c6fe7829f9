"""Writes batches of rows as CSV or as Parquet."""

import codecs
import csv
import io
import re
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sameseed.frontend.batch.tables.values import as_text, values_of

ROW_GROUP_BYTES = 8 << 20

# Spreadsheets skip leading spaces, and some take the full-width signs too.
FORMULA_START = re.compile(r"[\s\0]*[=+\-@＝＋－＠]")
SIGNED_NUMBER = re.compile(r" *[+-](\.?[0-9][0-9.,]*([eE][+-]?[0-9]+)?%?)? *")  # or a lone sign


def write_csv(file: IO[bytes], names: list[str], batches: Iterable[pa.RecordBatch], separator: str) -> int:
    """Returns how many cells got an apostrophe."""
    file.write(codecs.BOM_UTF8)  # or Excel reads the file in the system's old code page
    guarded = _write_rows(file, [names], separator)
    for batch in batches:
        guarded += _write_rows(file, zip(*map(values_of, batch.columns), strict=True), separator)
    return guarded


def write_parquet(file: IO[bytes], schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with pq.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(pa.record_batch(batch.columns, schema))
            if (size := size + batch.get_total_buffer_size()) >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _write_rows(file: IO[bytes], rows: Iterable[Iterable[Any]], separator: str) -> int:
    text, guarded = io.StringIO(newline=""), 0
    # All text is quoted, since a spreadsheet may split at several separators, and so start a cell anywhere.
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = list(map(_cell, row))
        for index, cell in enumerate(cells):
            if _is_formula(cell):
                cells[index] = f"'{cell}"
                guarded += 1
        writer.writerow(cells)
    file.write(text.getvalue().encode())
    return guarded


def _cell(value: Any) -> str | int:
    return value if type(value) is int else as_text(value)


def _is_formula(cell: str | int) -> bool:
    return isinstance(cell, str) and bool(FORMULA_START.match(cell)) and not SIGNED_NUMBER.fullmatch(cell)
