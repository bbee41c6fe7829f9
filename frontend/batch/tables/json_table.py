"""JSON objects as the rows of a table. Its columns are the keys that any of them has."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
import pyarrow as pa

from sameseed.core.errors import RequestError, SetupError
from sameseed.frontend.batch.lines import bytes_of
from sameseed.frontend.batch.records import Record, Records
from sameseed.frontend.batch.tables.table import Row, Table, in_batches
from sameseed.frontend.batch.tables.values import JsonColumn

MAX_COLUMNS = 4096


class JsonTable(Table):
    def __init__(self, records: Records) -> None:
        self._records = records
        self._columns: defaultdict[str, JsonColumn] = defaultdict(JsonColumn)
        first_problem = ""
        for record in records:
            cells, problem = _read(record)
            for name, value in cells.items():
                self._columns[name].add(value)
            if len(self._columns) > MAX_COLUMNS:
                raise SetupError(f"its rows have more than {MAX_COLUMNS:,} different keys")
            if problem and not first_problem:
                first_problem = f"Line {record.file_line}: {problem.message}"
        if not self._columns:
            advice = f"{first_problem} If it is CSV, give --separator" if first_problem else ""
            raise SetupError(f"it holds no rows. {advice}")
        self.schema = pa.schema([(name, column.arrow_type) for name, column in self._columns.items()])

    def has_objects_in(self, name: str) -> bool:
        return name in self._columns and dict in self._columns[name].kinds

    def rows(self, columns: Collection[int]) -> Iterator[Row]:
        names = list(self._columns)
        for record in self._records:
            cells, problem = _read(record)
            yield Row(record.file_line, {index: cells.get(names[index]) for index in columns}, problem)

    def batches(self) -> Iterator[pa.RecordBatch]:
        for records in in_batches(self._records, lambda record: len(record.text or "")):
            rows = [_read(record)[0] for record in records]
            arrays = [column.array([row.get(name) for row in rows]) for name, column in self._columns.items()]
            yield pa.record_batch(arrays, self.schema)


def _read(record: Record) -> tuple[dict[str, Any], RequestError | None]:
    try:
        cells = json.loads(bytes_of(record).decode())  # unlike msgspec, it reads the NaN that Python writes
        msgspec.json.encode(cells)  # refuses half of a surrogate pair, which no table can hold
    except RequestError as error:
        return {}, error
    except (ValueError, RecursionError) as error:
        return {}, RequestError(f"The row is not valid JSON: {getattr(error, 'msg', error)}.")
    return (cells, None) if isinstance(cells, dict) else ({}, RequestError("The row must be a JSON object."))
