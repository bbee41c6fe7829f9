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


def write_csv(file: IO[bytes], names: list[str], batches: Iterable[pa.RecordBatch], separator: str) -> None:
    file.write(codecs.BOM_UTF8)  # or Excel reads the file in the system's old code page
    file.write(_as_csv([names], separator))
    for batch in batches:
        file.write(_as_csv(zip(*map(values_of, batch.columns), strict=True), separator))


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


def _as_csv(rows: Iterable[Iterable[Any]], separator: str) -> bytes:
    # All text is quoted, since a spreadsheet may split at several separators, and so start a cell anywhere.
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(_cell, row) for row in rows
    )
    return text.getvalue().encode()


def _cell(value: Any) -> str | int:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if type(value) is int:
        return value
    text = as_text(value)
    return f"'{text}" if FORMULA_START.match(text) and not SIGNED_NUMBER.fullmatch(text) else text
