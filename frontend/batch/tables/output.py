"""An output that is a table. The results collect in a folder beside it, and are joined to the rows last."""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import pyarrow as pa

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.ledger import Ledger
from sameseed.frontend.batch.outputs import ORIGIN_SUFFIX, PARTS_SUFFIX, Origin, OutputFile, open_output
from sameseed.frontend.batch.source import Source
from sameseed.frontend.batch.tables.parquet_table import PARQUET_SUFFIXES
from sameseed.frontend.batch.tables.replies import Replies
from sameseed.frontend.batch.tables.requests import RowRequests
from sameseed.frontend.batch.tables.table import WORKBOOK_SUFFIXES, Table, folded
from sameseed.frontend.batch.tables.writers import write_csv, write_parquet

FOLDER_SUFFIX = ".results"
RECEIPT_SUFFIX = ".written"  # of an empty file, named by the hash of a table that this job wrote


def is_table(output: Address) -> bool:
    """Version 0.2 wrote JSONL under any name, and a job that it began goes on that way."""
    store, path = output.store, output.path
    if not path.lower().endswith((".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)):
        return False
    return not (
        store.exists(path + ORIGIN_SUFFIX) and (store.exists(path) or store.exists(path + PARTS_SUFFIX))
    )


class TableOutput:
    def __init__(self, address: Address) -> None:
        self._address, self._store, self._name = address, address.store, address.path.lower()
        if self._name.endswith(WORKBOOK_SUFFIXES):
            raise SetupError("workbooks are not written. Name a .csv, which spreadsheets open")
        self._path = address.canonical if address.is_local else address.path
        self._folder = self._path + FOLDER_SUFFIX
        self._check_replaceable()

    def open_results(self, ledger: Ledger, origin: Origin) -> AbstractContextManager[OutputFile]:
        address = replace(self._address, path=f"{self._folder}/results.jsonl")
        return open_output(address, ledger, origin, FOLDER_SUFFIX)

    def write(self, rows: RowRequests, source: Source, results: OutputFile) -> list[str]:
        """Replace the table in one step. Returns what the user should know of it."""
        draft = f"{self._folder}/table.draft"
        scratch_folder = self._folder if self._address.is_local else None
        try:
            with self._address.explained(), tempfile.TemporaryFile(dir=scratch_folder) as scratch:
                replies = Replies(results.finished_lines(), source.count, rows.reply_schema, scratch)
                with self._store.open(draft, "wb") as file:
                    notes = self._write(file, rows.table, replies, source.count)
            source.check_unchanged()  # or replies could stand beside other rows than their own
            with self._address.explained():
                self._publish(draft)
        finally:
            with suppress(SetupError), self._address.explained():
                self._store.rm_file(draft)
        if replies.unparsed:
            notes.append(
                f"{replies.unparsed:,} of the JSON replies are cut short, so their fields are empty."
            )
        return notes

    def _write(self, file: IO[bytes], table: Table, replies: Replies, count: int) -> list[str]:
        is_parquet = self._name.endswith(PARQUET_SUFFIXES)
        fields, batches = [*table.schema, *replies.fields], _joined(table, replies, count)
        # A CSV may repeat a name, but Parquet may not.
        names = _unique(table.schema.names, [], str) if is_parquet else table.schema.names
        names += _unique([field.name for field in replies.fields], names, folded)
        notes = [
            f"The name {field.name!r} is taken, so that column is {name!r}."
            for field, name in zip(fields, names, strict=True)
            if name != field.name
        ]
        separator = "\t" if self._name.endswith(".tsv") else table.separator
        if is_parquet:
            write_parquet(
                file, pa.schema(map(pa.Field.with_name, fields, names), table.schema.metadata), batches
            )
        elif guarded := write_csv(file, names, batches, separator):
            notes.append(f"A ' is put before {guarded:,} of the cells, so that they cannot run as formulas.")
        return notes

    def _publish(self, draft: str) -> None:
        """The receipt goes first, so that a run killed at any point leaves a table that has one."""
        self._check_replaceable()
        self._store.pipe_file(receipt := self._receipt_for(draft), b"")
        if self._address.is_local:
            with Path(draft).open("rb") as file:
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(self._path, draft)
            Path(draft).replace(self._path)
        else:
            self._store.cp_file(draft, self._path)
        for path in self._store.find(self._folder):
            if path.endswith(RECEIPT_SUFFIX) and Path(path).name != Path(receipt).name:
                self._store.rm_file(path)

    def _check_replaceable(self) -> None:
        store, path = self._store, self._path
        store.invalidate_cache()
        if store.exists(path) and not (store.isfile(path) and store.exists(self._receipt_for(path))):
            raise SetupError("it exists, and was edited or is not this job's. Remove it, or use another name")

    def _receipt_for(self, path: str) -> str:
        with self._store.open(path, "rb") as file:
            return f"{self._folder}/{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}{RECEIPT_SUFFIX}"


def _joined(table: Table, replies: Replies, count: int) -> Iterator[pa.RecordBatch]:
    done = 0
    for batch in table.batches():
        rows = batch.slice(0, count - done)
        columns = [*rows.columns, *replies.arrays(done, len(rows))]
        yield pa.record_batch(columns, names=[""] * len(columns))
        if (done := done + len(rows)) == count:
            return


def _unique(names: list[str], others: list[str], key: Callable[[str], str]) -> list[str]:
    """A name that is taken becomes `name_2`, or `name_3` and so on, but never one of the other names."""
    taken, reserved, unique = set(map(key, others)), set(map(key, [*others, *names])), []
    for name in names:
        choices = (f"{name}_{number}" for number in itertools.count(2))
        unique.append(
            next(each for each in choices if key(each) not in reserved) if key(name) in taken else name
        )
        taken.add(key(unique[-1]))
        reserved.add(key(unique[-1]))
    return unique
