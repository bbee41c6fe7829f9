"""Opens a batch's input in the format that its name and the flags ask for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.lines import ENVELOPE_CHARACTERS
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.batch.records import Records
from sameseed.frontend.batch.source import Source, requests_in, seekable
from sameseed.frontend.batch.tables.csv_table import CsvTable
from sameseed.frontend.batch.tables.json_table import JsonTable
from sameseed.frontend.batch.tables.parquet_table import (
    PARQUET_MAGIC,
    PARQUET_SUFFIXES,
    ParquetTable,
    Part,
    parts_in,
)
from sameseed.frontend.batch.tables.requests import RowRequests, Templates
from sameseed.frontend.batch.tables.table import WORKBOOK_SUFFIXES, Table

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@contextmanager
def open_input(
    address: Address, options: InputOptions, settings: Settings, *, as_rows: bool
) -> Iterator[tuple[Source, RowRequests | None]]:
    """JSON is a file of requests and has no rows, unless `as_rows` or a flag makes it a table."""
    templates = Templates(options)
    with ExitStack() as stack:
        with address.explained():
            content = _open(address, options, templates, settings.max_body_bytes, stack)
            if isinstance(content, Records) and not (as_rows or options.concern_rows):
                source, rows = Source(address, partial(requests_in, content), options.limit), None
            else:
                table = JsonTable(content) if isinstance(content, Records) else content
                rows = RowRequests(table, templates, options, settings.request_defaults)
                source = Source(address, rows.read, options.limit)
        yield source, rows


def _open(
    address: Address, options: InputOptions, templates: Templates, max_body_bytes: int, stack: ExitStack
) -> Table | Records:
    name = address.path.lower().removesuffix(".gz")
    if name.endswith(WORKBOOK_SUFFIXES):
        raise SetupError("it is a workbook. Save the sheet as CSV UTF-8")
    is_folder = address.given != "-" and address.store.info(address.path)["type"] == "directory"
    file = None if is_folder else seekable(address, stack)
    if file is None or name.endswith(PARQUET_SUFFIXES) or _starts_with(file, PARQUET_MAGIC):
        if options.concern_csv or options.encoding:
            raise SetupError(
                "it is Parquet, which takes no --separator, --header-line, --no-quotes or --encoding"
            )
        return ParquetTable(parts_in(address, stack) if file is None else [Part(file)])
    if options.concern_csv or name.endswith(CSV_SUFFIXES):
        if name.endswith(JSON_SUFFIXES):
            raise SetupError("it is JSON, which takes no --separator, --header-line or --no-quotes")
        return CsvTable(file, templates.columns, options)
    return Records(file, max_body_bytes + ENVELOPE_CHARACTERS, options.encoding)


def _starts_with(file: IO[bytes], magic: bytes) -> bool:
    file.seek(0)
    return file.read(len(magic)) == magic
