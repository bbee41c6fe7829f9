"""Where a batch's files are: a path on this machine, or an fsspec address such as `s3://bucket/key`."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from sameseed.core.errors import SetupError


@dataclass(frozen=True)
class Address:
    role: str
    given: str
    store: Any
    path: str

    @classmethod
    def of(cls, role: str, given: str) -> "Address":
        with _explained(f"The {role} {given!r}"):
            store, path = fsspec.url_to_fs(given) if "://" in given else (LocalFileSystem(), given)
            if isinstance(store, LocalFileSystem):
                path = str(Path(path).expanduser().absolute())
        return cls(role, given, store, path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, LocalFileSystem)

    @property
    def canonical(self) -> str:
        return os.path.realpath(self.path) if self.is_local else str(self.store.unstrip_protocol(self.path))

    def is_same_file(self, other: "Address") -> bool:
        if self.is_local and other.is_local and Path(self.path).exists() and Path(other.path).exists():
            return Path(self.path).samefile(other.path)
        return self.canonical == other.canonical

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn any exception in the block into a one-line `SetupError` that names this file."""
        with _explained(f"The {self.role} {self.given!r}"):
            yield


@contextmanager
def _explained(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store's client has exceptions of its own
        raise SetupError(f"{subject} cannot be used: {_reason(error)}.") from error


def _reason(error: Exception) -> str:
    match error:
        case FileNotFoundError():
            return "no such file, folder or bucket"
        case EOFError() | zlib.error():
            return "its gzip data is damaged or cut short"
        case OSError(strerror=str(reason)):
            return reason
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
