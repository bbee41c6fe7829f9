"""Reads the header of one GGUF file.

The `gguf` library's reader needs the whole file on disk, takes many seconds over a vocabulary, and trusts
the sizes that it finds.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from sameseed.core.checkpoint.files import Json, unreadable

DENSE_TYPES = ("F32", "F16", "BF16")
TYPES = (
    *DENSE_TYPES,
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
)
# Several times what the largest vocabularies and models need.
MOST_BYTES, MOST_ITEMS, MOST_ENTRIES, MOST_DIMENSIONS = 64 << 20, 1 << 21, 1 << 16, 4

_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUFValueType


@dataclass(frozen=True)
class StoredTensor:
    type: str
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    path: Path
    start: int

    @property
    def size(self) -> int:
        """In bytes."""
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // weights * size


@dataclass(frozen=True)
class Header:
    keys: Json
    tensors: dict[str, StoredTensor]

    def under(self, prefix: str) -> Json:
        """The keys that begin with `prefix` and a dot, without that beginning."""
        start = f"{prefix}."
        return {key.removeprefix(start): value for key, value in self.keys.items() if key.startswith(start)}


def read_header(chunks: Iterator[bytes], path: Path, size: int) -> Header:
    """`chunks` gives the file from its start, and is read no further than the header's end."""
    try:
        return _Reader(chunks, path, size).header()
    except (_FormatError, UnicodeDecodeError) as error:
        raise unreadable(path, error) from error


class _FormatError(Exception):
    pass


class _Reader:
    def __init__(self, chunks: Iterator[bytes], path: Path, size: int) -> None:
        self._chunks, self._path, self._size = chunks, path, size
        self._data, self._position = bytearray(), 0

    def header(self) -> Header:
        if self._size < 4 or self._bytes(4) != b"GGUF":
            raise _FormatError("it is not a folder or a GGUF file")
        if (version := self._number("I")) not in (2, 3):
            raise _FormatError(f"its GGUF version is {version}; only 2 and 3, little-endian, are supported")
        tensor_count, key_count = self._count("tensors", MOST_ENTRIES), self._count("keys", MOST_ENTRIES)
        keys = _unique([(self._text(), self._value()) for _ in range(key_count)])
        tensors = _unique([self._tensor() for _ in range(tensor_count)])
        alignment = keys.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise _FormatError(f"general.alignment is {alignment!r:.40}")
        return Header(keys, self._placed(tensors, alignment))

    def _placed(self, tensors: dict[str, StoredTensor], alignment: int) -> dict[str, StoredTensor]:
        """The header counts from the start of the data, which follows it."""
        data, end = self._position + -self._position % alignment, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start):
            if tensor.start < end or tensor.start % alignment:
                raise _FormatError(f"the tensor {name!r:.80} overlaps another, or is not aligned")
            end = tensor.start + tensor.size
        if tensors and data + end > self._size:
            raise _FormatError(f"it is cut short: it has {self._size} bytes, and needs {data + end}")
        return {name: replace(tensor, start=data + tensor.start) for name, tensor in tensors.items()}

    def _tensor(self) -> tuple[str, StoredTensor]:
        name = self._text()
        dimensions = self._count("dimensions in a tensor", MOST_DIMENSIONS, "I")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)]))
        number = self._number("I")
        if (kind := _TYPE_NAMES.get(number, f"number {number}")) not in TYPES:
            raise _FormatError(
                f"the tensor {name!r:.80} has the type {kind}, which is not supported; "
                f"these are: {', '.join(TYPES)}"
            )
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]:
            raise _FormatError(f"the tensor {name!r:.80} has the shape {shape}, which {kind} cannot have")
        return name, StoredTensor(kind, shape, self._path, self._number("Q"))

    def _value(self) -> Any:
        kind = self._number("I")
        if kind == GGUFValueType.ARRAY:
            return self._array()
        if kind == GGUFValueType.STRING:
            return self._text()
        value = self._number(_code(kind))
        # The shortest decimal with these bits is what the original config said: 0.7, not 0.699999988.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _array(self) -> list[Any]:
        kind, count = self._number("I"), self._count("items in an array", MOST_ITEMS)
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        layout = f"<{count}{_code(kind)}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))

    def _count(self, what: str, most: int, code: str = "Q") -> int:
        count: int = self._number(code)
        if count > most:
            raise _FormatError(f"its header claims {count} {what}; the limit is {most}")
        return count

    def _text(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode()

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def _bytes(self, count: int) -> bytearray:
        start, end = self._position, self._position + count
        if end > MOST_BYTES:
            raise _FormatError(f"its header claims {end} bytes or more; the limit is {MOST_BYTES}")
        while len(self._data) < end:
            if not (chunk := next(self._chunks, b"")):
                raise _FormatError(f"it is cut short: it has {self._size} bytes, and its header needs more")
            self._data += chunk
        self._position = end
        return self._data[start:end]


def _code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise _FormatError(f"its header has a value of the unknown type {kind}")
    return _NUMBERS[kind]


def _unique(entries: list[tuple[str, Any]]) -> Json:
    found: Json = {}
    for name, value in entries:
        if name in found:
            raise _FormatError(f"its header has {name!r:.80} twice")
        found[name] = value
    return found
