"""Read the watermark's key. Error messages must never quote the key file."""

import hashlib
import json
import os
import re

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings

MAX_FILE_BYTES = 4096


def read_keys(settings: Settings) -> tuple[int, ...]:
    """No key without a key file, one for `gumbel`, and keys A and B for `dual_key_gumbel`."""
    if settings.watermark_key_file is None:
        return ()
    key = _read_key(settings.watermark_key_file)
    if settings.watermark_algorithm == "gumbel":
        return (key,)
    return _derive(b"key_a", key), _derive(b"key_b", key)


def _read_key(path: str) -> int:
    if path.strip().isdigit() and not os.path.exists(path):  # noqa: PTH110 (pathlib's raises on long names)
        raise SetupError("watermark_key_file takes the path of a file that holds the key, not the key itself")
    try:
        with open(os.path.expanduser(path), "rb") as file:  # noqa: PTH111, PTH123
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"watermark_key_file {path!r} cannot be read: {error.strerror}") from None
    digits = content.decode(json.detect_encoding(content), "replace").strip()
    if len(content) > MAX_FILE_BYTES or not re.fullmatch("[0-9]+", digits) or int(digits) >= 1 << 64:
        raise SetupError(f"watermark_key_file {path!r} must hold one decimal number from 0 to 2^64 - 1")
    return int(digits)


def _derive(label: bytes, key: int) -> int:
    return int.from_bytes(hashlib.sha256(label + key.to_bytes(8, "big")).digest()[:8], "big")
