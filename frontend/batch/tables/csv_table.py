"""A CSV or TSV file as a table. Every cell is text, so `007` stays `007`."""

import itertools
from collections.abc import Collection, Iterator
from typing import IO

import pyarrow as pa

from sameseed.core.errors import RequestError
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.batch.tables.csv_header import find_header
from sameseed.frontend.batch.tables.csv_rows import CsvRow, CsvText
from sameseed.frontend.batch.tables.table import Row, Table, in_batches
from sameseed.frontend.body.wire import excerpt


class CsvTable(Table):
    def __init__(self, file: IO[bytes], wanted: Collection[str], options: InputOptions) -> None:
        text = CsvText(file, options.encoding, options.header_line or 1, has_quotes=not options.no_quotes)
        self._header = header = find_header(text, wanted, options)
        self._text = text._replace(first_line=header.line)
        self.schema = pa.schema([(name, pa.string()) for name in header.names])
        self.advice = header.advice
        if header.separator == ";":  # the spreadsheet that saved it would not split at commas
            self.separator = ";"
        if header.is_below_a_title:
            self.remark = f"The header is in line {header.line}. What stands above it is skipped."

    def rows(self, columns: Collection[int]) -> Iterator[Row]:
        for row in self._below_the_header():
            if len(row.cells) == len(self._header.names):
                yield Row(row.line, {index: _with_plain_line_breaks(row.cells[index]) for index in columns})
            else:
                yield Row(row.line, {}, self._ragged(row.cells))

    def batches(self) -> Iterator[pa.RecordBatch]:
        width = len(self.schema)
        for rows in in_batches(self._below_the_header(), lambda row: width + sum(map(len, row.cells))):
            even = ([*row.cells[:width], *[None] * (width - len(row.cells))] for row in rows)
            columns = [pa.array(cells, pa.string()) for cells in zip(*even, strict=True)]
            yield pa.record_batch(columns, self.schema)

    def _below_the_header(self) -> Iterator[CsvRow]:
        return itertools.islice(self._text.rows(self._header.separator, self._header.skips_spaces), 1, None)

    def _ragged(self, cells: list[str]) -> RequestError:
        width = len(self._header.names)
        message = f"The row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {width}."
        if extra := cells[width:]:  # they have no column in the output
            message += f" Left over: {excerpt(self._header.separator.join(extra), 1000)}."
        return RequestError(message)


def _with_plain_line_breaks(cell: str) -> str:
    """Their form depends on the system that saved the file, and the reply must not."""
    return cell.replace("\r\n", "\n").replace("\r", "\n")
