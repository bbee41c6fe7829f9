"""Vectors of 16 lanes for Numba code, with Python's operators. A scalar operand stands for 16 copies.

LLVM lowers a vector to one AVX-512 register, two of AVX2 or four of NEON. The lane count is the same
everywhere and the compiler may not fuse or reorder operations, so all those processors compute the same bits.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_I32 = ir.IntType(32)

# For functions that only kernels call.
inline = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(
            manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES)
        )


FLOATS = Vector(types.float32)
INTEGERS = Vector(types.int32)
MASK = Vector(types.boolean)


def instruction(result: Any, operands: Sequence[Any], emit: Callable[..., Any]) -> Any:
    """What an intrinsic returns, where `emit(context, builder, *values)` writes its code."""
    return result(*operands), lambda context, builder, _, values: emit(context, builder, *values)


def shuffled(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def repeated(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, _I32(0))
    return shuffled(builder, vector, vector, [0] * LANES)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def fused(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", a.type, a, b, c)


def _lanewise(operands: Sequence[Any], emit: Callable[..., Any], result: Vector | None = None) -> Any:
    """An operation on vectors and scalars, the scalars taking the type of the last vector."""
    vector = [kind for kind in operands if isinstance(kind, Vector)][-1]

    def spread(context: Any, builder: Any, *values: Any) -> Any:
        vectors = [
            value
            if isinstance(kind, Vector)
            else repeated(builder, context.cast(builder, value, kind, vector.element))
            for value, kind in zip(values, operands, strict=True)
        ]
        return emit(builder, *vectors)

    return instruction(result or vector, operands, spread)


def _define(python: Any, on_floats: Any, on_integers: Any, result: Vector | None = None) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        element = (a if isinstance(a, Vector) else b).element
        return _lanewise((a, b), on_floats if isinstance(element, types.Float) else on_integers, result)

    def implementation(a: Any, b: Any) -> Any:
        return apply(a, b)

    @overload(python, jit_options={"forceinline": True})
    def _(a: Any, b: Any) -> Any:
        return implementation if isinstance(a, Vector) or isinstance(b, Vector) else None


def _define_comparison(python: Any, symbol: str) -> None:
    _define(
        python,
        lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        lambda builder, a, b: builder.icmp_signed(symbol, a, b),
        MASK,
    )


_define(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_define(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define(operator.truediv, ir.IRBuilder.fdiv, None)
_define(operator.and_, None, ir.IRBuilder.and_)
_define(operator.or_, None, ir.IRBuilder.or_)
_define(operator.xor, None, ir.IRBuilder.xor)
_define(operator.lshift, None, ir.IRBuilder.shl)
_define(operator.rshift, None, ir.IRBuilder.lshr)  # shifts in zeros
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.gt, ">")


@intrinsic
def full(_: Any, value: Any, dtype: Any) -> Any:
    element = dtype.instance_type
    return instruction(
        Vector(element),
        (value, dtype),
        lambda context, builder, scalar, _: repeated(builder, context.cast(builder, scalar, value, element)),
    )


@intrinsic
def lane_numbers(_: Any) -> Any:
    numbers = ir.Constant(ir.VectorType(_I32, LANES), list(range(LANES)))
    return instruction(INTEGERS, (), lambda *_: numbers)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return _lanewise((a, b, c), fused)


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    return _lanewise((mask, a, b), ir.IRBuilder.select)


@inline
def at_least(x: Any, floor: Any) -> Any:
    """The larger of the two. A NaN in `x` stays."""
    return where(x < floor, floor, x)


@inline
def at_most(x: Any, ceiling: Any) -> Any:
    return where(x > ceiling, ceiling, x)


@intrinsic
def convert(_: Any, x: Any, dtype: Any) -> Any:
    """Integers to floats, or floats to wider ones."""
    result = Vector(dtype.instance_type)
    cast = ir.IRBuilder.fpext if isinstance(x.element, types.Float) else ir.IRBuilder.sitofp
    return instruction(
        result, (x, dtype), lambda context, builder, x, _: cast(builder, x, context.get_value_type(result))
    )


@intrinsic
def reinterpret(_: Any, x: Any, dtype: Any) -> Any:
    result = Vector(dtype.instance_type)
    return instruction(
        result, (x, dtype), lambda context, builder, x, _: builder.bitcast(x, context.get_value_type(result))
    )


@intrinsic
def multiply_high(_: Any, a: Any, b: Any) -> Any:
    """The high words of unsigned 32-bit products."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        wide = ir.VectorType(ir.IntType(64), LANES)
        product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
        return builder.trunc(builder.lshr(product, ir.Constant(wide, [32] * LANES)), a.type)

    return _lanewise((a, b), emit)


@intrinsic
def interleave(_: Any, a: Any, b: Any) -> Any:
    """a0, b0, a1, b1 and so on, as two vectors."""
    pair = types.UniTuple(a, 2)
    order = [lane + side for lane in range(LANES) for side in (0, LANES)]

    def emit(context: Any, builder: Any, a: Any, b: Any) -> Any:
        halves = [shuffled(builder, a, b, lanes) for lanes in (order[:LANES], order[LANES:])]
        return context.make_tuple(builder, pair, halves)

    return instruction(pair, (a, b), emit)


@intrinsic
def lane(_: Any, x: Any, index: Any) -> Any:
    return instruction(x.element, (x, index), lambda _, builder, x, index: builder.extract_element(x, index))


@intrinsic
def to_bits(_: Any, mask: Any) -> Any:
    """An integer whose bit i is lane i."""
    return instruction(
        types.int64,
        (mask,),
        lambda _, builder, mask: builder.zext(builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(64)),
    )


@inline
def from_bits(bits: int) -> Any:
    return ((1 << lane_numbers()) & bits) > 0


def _reduction(x: Vector, combine: Callable[..., Any]) -> Any:
    def emit(_: Any, builder: Any, x: Any) -> Any:
        while (half := x.type.count // 2) > 0:
            low, high = (shuffled(builder, x, x, range(start, start + half)) for start in (0, half))
            x = combine(builder, low, high)
        return builder.extract_element(x, _I32(0))

    return instruction(x.element, (x,), emit)


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes, always by the same tree."""
    return _reduction(x, ir.IRBuilder.fadd if isinstance(x.element, types.Float) else ir.IRBuilder.add)


@intrinsic
def greatest(_: Any, x: Any) -> Any:
    compare = ir.IRBuilder.fcmp_ordered if isinstance(x.element, types.Float) else ir.IRBuilder.icmp_signed
    return _reduction(x, lambda builder, a, b: builder.select(compare(builder, "<", a, b), b, a))
