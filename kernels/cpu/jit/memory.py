"""Pointers for Numba code. Unlike arrays they cost no reference count and no index check."""

import hashlib
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    make_attribute_wrapper,
    models,
    overload,
    register_model,
)

from sameseed.kernels.cpu.jit.vectors import (
    FLOATS,
    LANES,
    Vector,
    call,
    inline,
    instruction,
    lane_numbers,
    shuffled,
)

# Numba has no 16-bit floats, so two integer types stand for them.
BFLOAT16, FLOAT16 = types.uint16, types.int16

_I32 = ir.IntType(32)
_BYTES = ir.IntType(8).as_pointer()


class Table(types.Type):
    """The first two dimensions of a tensor. `table[row]` is a pointer."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Table({element})")


@register_model(Table)
class _TableModel(models.StructModel):
    def __init__(self, manager: Any, table: Table) -> None:
        sizes = [(name, types.int64) for name in ("rows", "width", "stride", "inner_stride")]
        super().__init__(manager, table, [("data", types.CPointer(table.element)), *sizes])


for _name in ("data", "rows", "width", "stride", "inner_stride"):
    make_attribute_wrapper(Table, _name, _name)


class Struct(types.Type):
    """A pointer to fields that stay the same while it is in use. Each has a type and an offset."""

    def __init__(self, fields: dict[str, tuple[Any, int]], version: str) -> None:
        self.fields = fields
        super().__init__(f"Struct({hashlib.sha256(f'{fields} {version}'.encode()).hexdigest()[:16]})")


register_model(Struct)(models.OpaqueModel)


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = Struct

    def generic_resolve(self, struct: Struct, name: str) -> Any:
        return struct.fields[name][0]


@lower_getattr_generic(Struct)
def _field(context: Any, builder: Any, struct: Struct, pointer: Any, name: str) -> Any:
    kind, offset = struct.fields[name]
    at = builder.gep(pointer, [_I32(offset)])
    if isinstance(kind, Struct):
        return at
    value = builder.load(builder.bitcast(at, context.get_value_type(kind).as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # lets LLVM lift it out of loops
    return value


@overload(operator.getitem, jit_options={"forceinline": True})
def _row(table: Any, row: Any) -> Any:
    def implementation(table: Any, row: Any) -> Any:
        return table.data + row * table.stride

    return implementation if isinstance(table, Table) else None


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return instruction(
        pointer, (pointer, types.int64), lambda _, builder, at, count: builder.gep(at, [count])
    )


@overload(operator.add, jit_options={"forceinline": True})
def _add(pointer: Any, count: Any) -> Any:
    def implementation(pointer: Any, count: Any) -> Any:
        return _advance(pointer, count)

    return implementation if isinstance(pointer, types.CPointer) else None


@intrinsic
def present(_: Any, pointer: Any) -> Any:
    """False for an operand that was None."""
    return instruction(types.boolean, (pointer,), lambda _, builder, at: cgutils.is_not_null(builder, at))


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    vector = Vector(pointer.dtype)

    def emit(context: Any, builder: Any, at: Any) -> Any:
        return builder.load(builder.bitcast(at, context.get_value_type(vector).as_pointer()), align=1)

    return instruction(vector, (pointer,), emit)


@intrinsic
def pointer_to(_: Any, pointer: Any, dtype: Any) -> Any:
    """The same address, as a pointer to another type."""
    result = types.CPointer(dtype.instance_type)
    return instruction(
        result,
        (pointer, dtype),
        lambda context, builder, at, _: builder.bitcast(at, context.get_value_type(result)),
    )


@intrinsic
def pointer_like(_: Any, pointer: Any, other: Any) -> Any:
    return instruction(other, (pointer, other), lambda _, builder, at, like: builder.bitcast(at, like.type))


@intrinsic
def widen(_: Any, pointer: Any) -> Any:
    """Load 16 floats of any type as float32.

    Lanes i and i + 8 of bfloat16 must share a word: a shift then widens one, and a mask the other.
    """

    def emit(context: Any, builder: Any, at: Any) -> Any:
        def read(element: Any, count: int) -> Any:
            return builder.load(builder.bitcast(at, ir.VectorType(element, count).as_pointer()), align=2)

        floats, half = context.get_value_type(FLOATS), LANES // 2
        if pointer.dtype == BFLOAT16:
            words = read(_I32, half)
            low = builder.shl(words, ir.Constant(words.type, [16] * half))
            high = builder.and_(words, ir.Constant(words.type, [-1 << 16] * half))
            return builder.bitcast(shuffled(builder, low, high, range(LANES)), floats)
        if pointer.dtype == FLOAT16:
            return builder.fpext(read(ir.HalfType(), LANES), floats)
        return read(ir.FloatType(), LANES)

    return instruction(FLOATS, (pointer,), emit)


def _store_as(pointer: Any, vector: Vector, change: Callable[[Any, Any], Any]) -> Any:
    def emit(_: Any, builder: Any, at: Any, x: Any) -> None:
        x = change(builder, x)
        builder.store(x, builder.bitcast(at, x.type.as_pointer()), align=1)

    return instruction(types.void, (pointer, vector), emit)


@intrinsic
def store(_: Any, pointer: Any, x: Any) -> Any:
    return _store_as(pointer, Vector(pointer.dtype), lambda _, x: x)


@intrinsic
def store_bytes(_: Any, pointer: Any, x: Any) -> Any:
    """Store each integer's lowest byte."""
    return _store_as(pointer, x, lambda builder, x: builder.trunc(x, ir.VectorType(ir.IntType(8), LANES)))


@intrinsic
def store_low_halves(_: Any, pointer: Any, x: Any) -> Any:
    """Store each integer's lower 16 bits."""
    return _store_as(pointer, x, lambda builder, x: builder.trunc(x, ir.VectorType(ir.IntType(16), LANES)))


@intrinsic
def store_rounded(_: Any, pointer: Any, x: Any) -> Any:
    """Store floats as the pointer's type, float32 or float16."""
    halves = ir.VectorType(ir.HalfType(), LANES)
    return _store_as(
        pointer, x, lambda builder, x: builder.fptrunc(x, halves) if pointer.dtype == FLOAT16 else x
    )


def _masked(operation: str, pointer: Any) -> str:
    letter = "f" if isinstance(pointer.dtype, types.Float) else "i"
    return f"llvm.masked.{operation}.v{LANES}{letter}{pointer.dtype.bitwidth}.p0"


@intrinsic
def _load_masked(_: Any, pointer: Any, mask: Any) -> Any:
    vector = Vector(pointer.dtype)

    def emit(context: Any, builder: Any, at: Any, mask: Any) -> Any:
        kind = context.get_value_type(vector)
        at = builder.bitcast(at, kind.as_pointer())
        return call(builder, _masked("load", pointer), kind, at, _I32(4), mask, ir.Constant(kind, None))

    return instruction(vector, (pointer, mask), emit)


@intrinsic
def _store_masked(_: Any, pointer: Any, x: Any, mask: Any) -> Any:
    def emit(_: Any, builder: Any, at: Any, x: Any, mask: Any) -> None:
        at = builder.bitcast(at, x.type.as_pointer())
        call(builder, _masked("store", pointer), ir.VoidType(), x, at, _I32(4), mask)

    return instruction(types.void, (pointer, Vector(pointer.dtype), mask), emit)


@inline
def load_first(pointer: Any, count: int) -> Any:
    """Load no more than `count` lanes. The others are zero."""
    return load(pointer) if count >= LANES else _load_masked(pointer, lane_numbers() < count)


@inline
def store_first(pointer: Any, x: Any, count: int) -> None:
    if count >= LANES:
        store(pointer, x)
    else:
        _store_masked(pointer, x, lane_numbers() < count)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start bringing a cache line in. Any address will do, even an invalid one."""

    def emit(_: Any, builder: Any, at: Any) -> None:
        read, second_level, data = _I32(0), _I32(2), _I32(1)
        call(
            builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(at, _BYTES), read, second_level, data
        )

    return instruction(types.void, (pointer,), emit)
