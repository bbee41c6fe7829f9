"""How a Python function becomes a kernel: machine code of one C signature, cached on disk.

A kernel is `function(arguments, first, last, scratch)`. It does tasks `first` to `last - 1`, and has the
thread's scratch memory to itself. The annotations of its `arguments` class give that struct's layout.
An operand such as `Norm` is annotated with a class that lists the fields which the kernel reads of it.
"""

import hashlib
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import torch
from numba import cfunc, types
from torch import Tensor

from sameseed.kernels.cpu.jit.memory import BFLOAT16, FLOAT16, Struct, Table

Floats = Annotated[Any, types.CPointer(types.float32)]
Integers = Annotated[Any, types.CPointer(types.int32)]
FloatTable = Annotated[Any, Table(types.float32)]
IntegerTable = Annotated[Any, Table(types.int32)]
ByteTable = Annotated[Any, Table(types.uint8)]
Weights = Annotated[Any, "a table of floats, for whose type the kernel is compiled"]

_WEIGHT_TYPES = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: types.float32}
_TENSOR_TYPES = {element: dtype for dtype, element in _WEIGHT_TYPES.items()}
_TENSOR_TYPES |= {types.uint8: torch.uint8, types.int32: torch.int32, types.int64: torch.int64}


@cache
def _sources_digest() -> str:
    cpu = Path(__file__).parents[1]
    sources = [*cpu.rglob("*.py"), *cpu.parent.glob("*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]


def compile_cached(function: Callable[..., None], *operands: Any) -> Any:
    # The name picks Numba's index file. An older release's index may name modules that no longer exist.
    function.__qualname__ = f"{function.__name__}_{_sources_digest()}"
    compiler = partial(cfunc, types.void(*operands), error_model="numpy")
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # no folder is writable, as in a read-only container
        return compiler(cache=False)(function)


class Layout:
    """A struct of 8-byte words, laid out by a class's annotations and filled from an object's attributes."""

    def __init__(self, annotated: type, weights: torch.dtype = torch.float32) -> None:
        self._fields: list[tuple[str, Callable[[Any], bytes], bytes]] = []
        members, self.size = {}, 0
        for name, hint in get_type_hints(annotated, include_extras=True).items():
            kind, size, encoder = _field(name, hint, weights)
            members[name] = (kind, self.size)
            self._fields.append((name, encoder, bytes(size)))
            self.size += size
        # Numba's cache watches only the kernel's own file. With the digest, an edit of any other misses too.
        self.type: Struct = Struct(members, _sources_digest())

    def encode(self, source: Any, known: dict[tuple[object, int], bytes] | None = None) -> bytes:
        """`known` remembers operands by identity, since a step passes the same ones to every layer."""
        known, parts = {} if known is None else known, []
        for name, encoder, zeros in self._fields:
            value = getattr(source, name)
            key = encoder, id(value)
            if key not in known:
                known[key] = zeros if value is None else encoder(value)
            parts.append(known[key])
        return b"".join(parts)


def _field(name: str, hint: Any, weights: torch.dtype) -> tuple[Any, int, Callable[[Any], bytes]]:
    """A field's Numba type, its size, and what turns a value into its bytes."""
    if hint in (int, bool):
        return types.int64, 8, struct.Struct("q").pack
    if hint is float:
        return types.float64, 8, struct.Struct("d").pack
    kind = Table(_WEIGHT_TYPES[weights]) if hint == Weights else hint.__metadata__[0]
    if isinstance(kind, type):
        layout = Layout(kind, weights)
        return layout.type, layout.size, layout.encode
    if isinstance(kind, Table):
        return kind, 40, partial(_table, name, _TENSOR_TYPES[kind.element])
    return kind, 8, partial(_pointer, name, _TENSOR_TYPES[kind.dtype])


def _pointer(name: str, dtype: torch.dtype, tensor: Tensor) -> bytes:
    # Kernels follow raw pointers, so a mismatch here would corrupt memory instead of raising.
    if tensor.dtype != dtype or not tensor.is_cpu or (tensor.stride(-1) != 1 and tensor.shape[-1] > 1):
        raise TypeError(f"{name} must be a CPU tensor of {dtype} with contiguous rows")
    return struct.pack("q", tensor.data_ptr())


def _table(name: str, dtype: torch.dtype, tensor: Tensor) -> bytes:
    return _pointer(name, dtype, tensor) + struct.pack("4q", *tensor.shape[:2], *tensor.stride()[:2])


@dataclass(frozen=True)
class Compiled:
    layout: Layout
    code: Any


@cache
def compiled(kernel: Callable[..., None], weights: torch.dtype) -> Compiled:
    layout = Layout(next(iter(get_type_hints(kernel).values())), weights)
    scratch = types.CPointer(types.float32)
    return Compiled(layout, compile_cached(kernel, layout.type, types.int64, types.int64, scratch))
