"""The SHA-256 of a file. A large file's hash is cached on disk until the file changes."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

REMEMBERED_FROM_BYTES = 16 << 20


def file_hash(path: Path) -> bytes:
    status = path.stat()
    if status.st_size < REMEMBERED_FROM_BYTES:
        return _read(path)
    identity = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    entry = Path(caches, "sameseed", "hashes", hashlib.sha256(repr(identity).encode()).hexdigest())
    with suppress(OSError):
        if len(digest := entry.read_bytes()) == hashlib.sha256().digest_size:  # else it is half-written
            return digest
    digest = _read(path)
    with suppress(OSError):  # with no writable cache, startup is only slower
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(digest)
    return digest


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
