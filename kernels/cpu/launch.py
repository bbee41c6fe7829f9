"""How a Python function becomes a kernel: machine code of one C signature, cached on disk.

A kernel is `function(arguments, first, last, scratch)`. It does tasks `first` to `last - 1`, and has the
thread's scratch memory to itself. The annotations of its `arguments` class give that struct's layout.
"""

import hashlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import torch
from numba import cfunc, types
from torch import Tensor

from sameseed.kernels.cpu.memory import Struct, Table

Floats = Annotated[Any, types.CPointer(types.float32)]
Integers = Annotated[Any, types.CPointer(types.int32)]
FloatTable = Annotated[Any, Table(types.float32)]
IntegerTable = Annotated[Any, Table(types.int32)]
Weights = Annotated[Any, "a table of the weights' own type"]

# Numba has no 16-bit floats, so two integer types stand for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16
_WEIGHT_TYPES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: types.float32}
_TENSOR_TYPES = {element: dtype for dtype, element in _WEIGHT_TYPES.items()} | {types.int32: torch.int32}
_SCALARS = {int: types.int64, bool: types.int64, float: types.float64}


@cache
def _sources_digest() -> str:
    sources = [*Path(__file__).parent.glob("*.py"), *Path(__file__).parent.parent.glob("*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]


def compile_cached(function: Callable[..., None], *operands: Any) -> Any:
    return cfunc(types.void(*operands), cache=True, error_model="numpy")(function)


class Layout:
    """A struct of 8-byte words, laid out by a class's annotations and filled from an object's attributes."""

    def __init__(self, annotated: type, weights: torch.dtype = torch.float32) -> None:
        self._fields: list[tuple[str, Any]] = []
        members, self.size = {}, 0
        for name, hint in get_type_hints(annotated, include_extras=True).items():
            if hint == Weights:
                kind = Table(_WEIGHT_TYPES[weights])
            elif hasattr(hint, "__metadata__"):
                kind = hint.__metadata__[0]
            else:
                kind = _SCALARS.get(hint) or Layout(hint, weights)
            self._fields.append((name, kind))
            members[name] = (kind.type if isinstance(kind, Layout) else kind, self.size)
            self.size += _size(kind)
        # Numba's cache watches the kernel's own file only. This changes the signature when any other does.
        self.type: Struct = Struct(members, _sources_digest())

    def encode(self, source: Any) -> bytes:
        return b"".join(self._encode_fields(source))

    def _encode_fields(self, source: Any) -> Iterator[bytes]:
        for name, kind in self._fields:
            value = getattr(source, name)
            if value is None:
                yield bytes(_size(kind))
            elif isinstance(kind, Layout):
                yield from kind._encode_fields(value)
            elif isinstance(value, Tensor):
                yield _encode_tensor(name, value, kind)
            else:
                yield struct.pack("d" if kind is types.float64 else "q", value)


def _size(kind: Any) -> int:
    return kind.size if isinstance(kind, Layout) else 40 if isinstance(kind, Table) else 8


def _encode_tensor(name: str, tensor: Tensor, kind: Any) -> bytes:
    table = isinstance(kind, Table)
    dtype, strides = _TENSOR_TYPES[kind.element if table else kind.dtype], tensor.stride()
    # Kernels follow raw pointers, so a mismatch here would corrupt memory instead of raising.
    if tensor.dtype != dtype or not tensor.is_cpu or (strides[-1] != 1 and tensor.shape[-1] > 1):
        raise TypeError(f"{name} must be a CPU tensor of {dtype} with contiguous rows")
    if table:
        return struct.pack("5q", tensor.data_ptr(), *tensor.shape[:2], *strides[:2])
    return struct.pack("q", tensor.data_ptr())


@dataclass(frozen=True)
class Compiled:
    layout: Layout
    code: Any


@cache
def compiled(kernel: Callable[..., None], weights: torch.dtype) -> Compiled:
    layout = Layout(next(iter(get_type_hints(kernel).values())), weights)
    scratch = types.CPointer(types.float32)
    return Compiled(layout, compile_cached(kernel, layout.type, types.int64, types.int64, scratch))
