"""A batch's input. It is read once to count and hash its records, and again as they are needed."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
from numpy.typing import NDArray

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.lines import ENVELOPE_CHARACTERS, Line, read_line
from sameseed.frontend.batch.records import Records

ID_DIGEST_BYTES = 16


class Source:
    def __init__(self, address: Address, records: Records) -> None:
        self._address, self._records = address, records
        self.sha256, self._repeats = _survey(records)
        self.count = len(self._repeats)

    def lines(self, wanted: Callable[[int], bool]) -> Iterator[Line]:
        with self._address.explained():
            seen = 0
            for record in self._records:
                if (seen := record.number) > self.count:
                    break
                if wanted(seen):
                    yield read_line(record, repeats_an_id=bool(self._repeats[seen - 1]))
            if seen != self.count:
                raise SetupError("it changed while the job ran")


@contextmanager
def open_source(address: Address, max_body_bytes: int) -> Iterator[Source]:
    with ExitStack() as stack:
        with address.explained():
            source = Source(address, Records(_seekable(address, stack), max_body_bytes + ENVELOPE_CHARACTERS))
            if not source.count:
                raise SetupError("it holds no requests")
        yield source


def _seekable(address: Address, stack: ExitStack) -> IO[bytes]:
    """A pipe or a download is copied to disk, where it can be read twice and cannot change or expire."""
    if address.given == "-":
        file = sys.stdin.buffer
    elif address.is_local:
        file = stack.enter_context(Path(address.path).open("rb"))  # noqa: SIM115
    else:
        file = stack.enter_context(address.store.open(address.path, "rb"))
    if address.is_local and file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    return copy


def _survey(records: Records) -> tuple[str, NDArray[np.bool_]]:
    """The records' hash, and which of them repeat an earlier id. Sorting takes a third of a set's memory."""
    content, ids = hashlib.sha256(), bytearray()
    for record in records:
        content.update(f"{record.text}\0".encode(errors="surrogatepass"))
        custom_id = msgspec.json.encode(read_line(record).custom_id)
        ids += hashlib.blake2b(custom_id, digest_size=ID_DIGEST_BYTES).digest()
    digests = np.frombuffer(ids, f"S{ID_DIGEST_BYTES}")
    order = np.argsort(digests, kind="stable")
    ordered = digests[order]
    repeats = np.zeros(len(digests), bool)
    repeats[order[1:]] = ordered[1:] == ordered[:-1]
    return content.hexdigest(), repeats
