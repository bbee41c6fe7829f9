"""A batch's requests. They are read once to count and hash them, and again as they are needed."""

import hashlib
import itertools
import shutil
import sys
import tempfile
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import msgspec
import numpy as np
from numpy.typing import NDArray

from sameseed.core.errors import RequestError, SetupError
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.lines import Line, default_id, read_line
from sameseed.frontend.batch.records import Records
from sameseed.frontend.body.wire import excerpt

ID_DIGEST_BYTES = 16

Requests = Iterator[tuple[Line, bytes]]  # each with the bytes that stand for it in the input's hash


class Source:
    """Of the input's `total` requests, a run takes the first `count`. Each call of `read` starts anew."""

    def __init__(self, address: Address, read: Callable[[], Requests], limit: int | None) -> None:
        self._address, self._read = address, read
        content, ids, self._checksums = hashlib.sha256(), bytearray(), array("I")
        for line, data in read():
            content.update(data + b"\0")
            self._checksums.append(zlib.crc32(data))
            ids += hashlib.blake2b(msgspec.json.encode(line.custom_id), digest_size=ID_DIGEST_BYTES).digest()
        self.sha256, self._repeats_an_id = content.hexdigest(), _repeats(ids)
        self.total = len(self._checksums)
        self.count = min(self.total, limit or self.total)
        if not self.total:
            raise SetupError("it holds no requests")

    def lines(self, wanted: Callable[[int], bool]) -> Iterator[Line]:
        with self._address.explained():
            unchanged = 0
            for line, data in itertools.islice(self._read(), self.count):
                if zlib.crc32(data) != self._checksums[unchanged]:
                    break
                if wanted(line.number):
                    yield _refused_for_its_id(line) if self._repeats_an_id[unchanged] else line
                unchanged += 1
            if unchanged != self.count:
                raise SetupError("it changed while the job ran")

    def check_unchanged(self) -> None:
        deque(self.lines(lambda _: False), maxlen=0)


def requests_in(records: Records) -> Requests:
    for record in records:
        yield read_line(record), f"{record.text}".encode(errors="surrogatepass")


def seekable(address: Address, stack: ExitStack) -> IO[bytes]:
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


def _repeats(ids: bytearray) -> NDArray[np.bool_]:
    """Which of the digests repeat an earlier one. Sorting takes a third of a set's memory."""
    digests = np.frombuffer(ids, f"S{ID_DIGEST_BYTES}")
    order = np.argsort(digests, kind="stable")
    ordered = digests[order]
    repeats = np.zeros(len(digests), bool)
    repeats[order[1:]] = ordered[1:] == ordered[:-1]
    return repeats


def _refused_for_its_id(line: Line) -> Line:
    """It becomes `line-N`, or its error would hide the earlier line's result."""
    message = f"An earlier {line.unit.lower()} has custom_id {excerpt(str(line.custom_id))}."
    return replace(line, custom_id=default_id(line.number), refusal=RequestError(message, "custom_id"))
