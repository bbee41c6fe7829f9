"""A batch's output file, written so that a run cut off at any moment can be resumed."""

import errno
import fcntl
import io
import math
import os
import shutil
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.ledger import Ledger
from sameseed.frontend.batch.results import Result

ORIGIN_SUFFIX = ".origin.json"
PARTS_SUFFIX = ".parts"
DRAFT_SUFFIX = ".tidying"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """The input and the model behind an output. It is stored beside the output, and checked on a resume."""

    input_sha256: str
    model: str
    revision: str
    recipe_sha256: str | None = None  # of the templates and defaults that turn a table's rows into requests
    adapters: dict[str, str] = {}  # their digests by name. The served model's own has the name "".


class OutputFile(ABC):
    """`folder_suffix` names the folder beside the output, if any, that a fresh start must remove too."""

    def __init__(self, address: Address, ledger: Ledger, folder_suffix: str | None) -> None:
        self.address, self.ledger, self._folder_suffix = address, ledger, folder_suffix

    def write(self, result: Result) -> None:
        self._append(result.data)
        self.ledger.enter(result)

    @abstractmethod
    def _append(self, data: bytes) -> None: ...

    @abstractmethod
    def save(self) -> None:
        """Make what was written durable. It may be slow, and may be called on any thread."""

    def finish(self) -> None:
        self.save()

    def finished_lines(self) -> Iterator[bytes]:
        """One line for each result. Call `finish` first."""
        with self.address.store.open(self.address.path, "rb") as file:
            yield from io.BufferedReader(file)

    def _claim(self, origin: Origin, *, has_results: bool) -> None:
        store, path = self.address.store, self.address.path + ORIGIN_SUFFIX
        if not has_results:
            store.pipe_file(path, msgspec.json.encode(origin) + b"\n")
            return
        try:
            earlier = msgspec.json.decode(store.cat_file(path), type=Origin)
        except (FileNotFoundError, msgspec.DecodeError):
            raise SetupError(f"it exists, and no {ORIGIN_SUFFIX} file says that a batch wrote it") from None
        folder = f" and its {self._folder_suffix} folder" if self._folder_suffix else ""
        advice = f"Remove it{folder}, or use another name"
        if earlier.recipe_sha256 != origin.recipe_sha256:
            raise SetupError(f"it holds the results of another template or other request_defaults. {advice}")
        if earlier.input_sha256 != origin.input_sha256:
            raise SetupError(f"it holds the results of another input. {advice}")
        if earlier.revision != origin.revision:
            raise SetupError(f"it holds results of model {earlier.model!r} at revision {earlier.revision}")
        if differences := earlier.adapters.items() ^ origin.adapters.items():
            name = min(differences)[0] or earlier.model
            raise SetupError(f"the adapter {name!r} has changed, come or gone since its results. {advice}")


class LocalFile(OutputFile):
    def __init__(
        self, address: Address, ledger: Ledger, folder_suffix: str | None, origin: Origin, stack: ExitStack
    ) -> None:
        super().__init__(address, ledger, folder_suffix)
        path = Path(address.canonical)
        if path.exists() and not path.is_file():
            raise SetupError("it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(_locked(path))
        self._claim(origin, has_results=path.stat().st_size > 0)
        with path.open("rb") as written:
            kept = self.ledger.recall(written)
        draft = path.with_name(path.name + DRAFT_SUFFIX)
        try:
            if kept.size == kept.end:
                _cut(path, kept.end)
            else:
                stack.enter_context(_locked(draft))  # it replaces the locked file, so it needs its own lock
                self._rewrite(path, draft, kept.size)
        finally:
            draft.unlink(missing_ok=True)  # a killed run may have left one too
        self._file = stack.enter_context(path.open("ab", buffering=0))

    def _rewrite(self, path: Path, draft: Path, size: int) -> None:
        """Drop lines from the middle, in a copy: a crash while moving lines in place would lose some."""
        try:
            with path.open("rb") as written, draft.open("wb") as kept:
                kept.writelines(self.ledger.sift(written))
                kept.flush()
                os.fsync(kept.fileno())
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            room = f"{math.ceil(size / 1e6):,} MB free in its folder"
            raise SetupError(f"{error.strerror}. Dropping the results to retry needs {room}") from None
        shutil.copymode(path, draft)
        draft.replace(path)

    def _append(self, data: bytes) -> None:
        with self.address.explained():
            end = self._file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._file.truncate(end)  # or the next result would be joined to this half
                raise

    def save(self) -> None:
        with self.address.explained():
            os.fsync(self._file.fileno())


class ObjectStoreFile(OutputFile):
    """Objects cannot be appended to, so each save uploads a part, and `finish` joins the parts."""

    def __init__(self, address: Address, ledger: Ledger, folder_suffix: str | None, origin: Origin) -> None:
        super().__init__(address, ledger, folder_suffix or PARTS_SUFFIX)
        self._store, self._folder = address.store, address.path + PARTS_SUFFIX
        self._unsaved: list[bytes] = []
        self._saving = threading.Lock()
        self._claim(origin, has_results=bool(self._files()))
        self.ledger.recall(self._read(self._files()))

    def _append(self, data: bytes) -> None:
        self._unsaved.append(data)

    def save(self) -> None:
        with self._saving, self.address.explained():
            if lines := self._unsaved.copy():
                self._store.pipe_file(self._new_part(), b"".join(lines))
                del self._unsaved[: len(lines)]  # after the upload, so the next save retries a failed one

    def finish(self) -> None:
        self.save()
        with self.address.explained():
            if not (parts := self._parts()):
                return
            # Join under a new name: a failed upload may leave a partial object, and would spoil the output.
            files, joined = self._files(), self._new_part()
            with self._store.open(joined, "wb") as file:
                count = sum(bool(file.write(data)) for data in self.ledger.sift(self._read(files)))
            if count != self.ledger.entered:
                raise SetupError("some of its parts are gone. Run the same command again")
            self._store.cp_file(joined, self.address.path)
            for part in [*parts, joined]:
                self._store.rm_file(part)

    def _new_part(self) -> str:
        return f"{self._folder}/{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"

    def _parts(self) -> list[str]:
        self._store.invalidate_cache()
        return sorted(self._store.find(self._folder))

    def _files(self) -> list[str]:
        """Newest first, so that of two failures of one line the later is kept."""
        parts, output = self._parts(), self.address.path
        return [*reversed(parts), *([output] if self._store.isfile(output) else [])]

    def _read(self, files: list[str]) -> Iterator[bytes]:
        for name in files:
            with self._store.open(name, "rb") as file:
                yield from io.BufferedReader(file)  # fsspec's own readline copies a block for each line


@contextmanager
def open_output(
    address: Address, ledger: Ledger, origin: Origin, folder_suffix: str | None = None
) -> Iterator[OutputFile]:
    """What was written is saved, however the block ends."""
    with ExitStack() as stack:
        with address.explained():
            if address.given == "-" or address.path.endswith(COMPRESSED):
                raise SetupError("results go to a plain file, from which a stopped job can resume")
            if address.is_local:
                output: OutputFile = LocalFile(address, ledger, folder_suffix, origin, stack)
            else:
                output = ObjectStoreFile(address, ledger, folder_suffix, origin)
        stack.callback(output.save)
        yield output


def _cut(path: Path, end: int) -> None:
    """Drop what follows `end`, such as a half-written line, and see that the last line is closed."""
    with path.open("r+b") as file:
        if file.seek(0, os.SEEK_END) > end:
            file.truncate(end)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("ab") as file:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError("another job is writing it") from None
        yield
