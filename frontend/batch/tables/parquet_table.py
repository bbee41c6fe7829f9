"""A Parquet file, or a folder of them, as a table."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.tables.parquet_schema import merged, with_metadata_of, with_text_columns
from sameseed.frontend.batch.tables.table import BATCH_BYTES, BATCH_ROWS, Row, Table
from sameseed.frontend.batch.tables.values import values_of

PARQUET_SUFFIXES = (".parquet", ".pq")
PARQUET_MAGIC = b"PAR1"
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
READ_BUFFER_BYTES = 1 << 16  # for each column. Without a buffer, pyarrow reads a row group whole.


class Part(NamedTuple):
    file: IO[bytes] | Path
    name: str = ""  # its path within the folder

    @property
    def partition(self) -> dict[str, str | None]:
        """The columns that stand in its path, as in `year=2024/part-0.parquet`."""
        pairs = (folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder)
        return {unquote(name): None if value == NULL_PARTITION else unquote(value) for name, value in pairs}

    def stored_schema(self) -> pa.Schema:
        with self.opened() as file:
            return file.schema_arrow

    @contextmanager
    def opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self.file,
                buffer_size=READ_BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # Spark's unit. In nanoseconds, 9999-12-31 becomes 1816.
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise SetupError(f"{self.name or 'it'} cannot be read as Parquet: {error}") from None


class ParquetTable(Table):
    unit = "Row"

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        first = parts[0].stored_schema()
        if len(set(first.names)) < len(first):
            raise SetupError("two of its columns have the same name")
        schema = with_text_columns(first, parts[0].partition)
        for part in parts[1:]:
            try:
                schema = merged(schema, with_text_columns(part.stored_schema(), part.partition))
            except pa.ArrowException as error:
                raise SetupError(f"{part.name} does not match the files before it: {error}") from None
        self.schema = with_metadata_of(first, schema)

    def rows(self, columns: Collection[int]) -> Iterator[Row]:
        number = 0
        for batch in self._read(pa.schema([self.schema.field(index) for index in columns])):
            for cells in zip(*map(values_of, batch.columns), strict=True):
                yield Row(number := number + 1, dict(zip(columns, cells, strict=True)))

    def batches(self) -> Iterator[pa.RecordBatch]:
        return self._read(self.schema)

    def _read(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for part in self._parts:
            with part.opened() as file:
                stored = [name for name in file.schema_arrow.names if name in schema.names]
                for batch in file.iter_batches(_rows_in_a_batch(file), columns=stored, use_threads=False):
                    yield pa.record_batch([_column(batch, field, part) for field in schema], schema)


def parts_in(folder: Address, stack: ExitStack) -> list[Part]:
    """In the order of their names, which pandas follows too. A store's files are copied to disk."""
    root = folder.store.info(folder.path)["name"].rstrip("/")
    names = sorted(filter(_is_data, (path[len(root) + 1 :] for path in folder.store.find(root))))
    if not names:
        raise SetupError("it is a folder without .parquet files")
    if folder.is_local:
        return [Part(Path(root, name), name) for name in names]
    copies = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for index, name in enumerate(names):
        folder.store.get_file(f"{root}/{name}", str(copies / str(index)))
    return [Part(copies / str(index), name) for index, name in enumerate(names)]


def _is_data(name: str) -> bool:
    """Spark and its kin keep their own files under names such as `_temporary`."""
    is_hidden = any(each.startswith((".", "_")) and "=" not in each for each in PurePosixPath(name).parts)
    return name.lower().endswith(PARQUET_SUFFIXES) and not is_hidden


def _rows_in_a_batch(file: pq.ParquetFile) -> int:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
    return min(BATCH_ROWS, BATCH_BYTES // max(row_bytes, 1)) or 1


def _column(batch: pa.RecordBatch, field: pa.Field, part: Part) -> pa.Array:
    if field.name in batch.schema.names:
        return batch[field.name].cast(field.type)
    if (value := part.partition.get(field.name)) is None:
        return pa.nulls(len(batch), field.type)
    return pa.repeat(value, len(batch)).cast(field.type)
