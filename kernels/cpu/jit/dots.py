"""Dot products of bytes and of bfloat16 pairs. Each is defined in plain operations, and uses a special
instruction only where that gives exactly the same bits.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sameseed.kernels.cpu.jit.processor import AVX2, AVX512, AVX512_VNNI, AVX_VNNI, BFLOAT16_DOT, BYTE_DOT
from sameseed.kernels.cpu.jit.vectors import (
    INTEGERS,
    LANES,
    call,
    fused,
    instruction,
    repeated,
    shuffled,
)

SMALL_CODES = 32  # with codes below this, eight products of a code and an int8 fit in an int16
PAIR_WORDS = 1 if BFLOAT16_DOT else 2  # an input pair is one word of two bfloat16, or two float32

_I8, _I16, _I32 = map(ir.IntType, (8, 16, 32))


def flips_top_bit(small: bool) -> bool:
    """Whether `add_byte_dots` takes 128 from each code, as AVX2 must for large ones so as not to saturate."""
    return AVX2 and not BYTE_DOT and not small


@intrinsic
def add_byte_dots(_: Any, sums: Any, codes: Any, inputs: Any, small: Any) -> Any:
    """To each lane, add the dot product of its 16 unsigned codes, four in each vector, with 16 int8s."""

    def emit(_: Any, builder: Any, sums: Any, codes: Any, inputs: Any, small: Any) -> Any:
        steps = [builder.extract_value(codes, step) for step in range(4)]
        steps += [repeated(builder, builder.load(builder.gep(inputs, [_I32(step)]))) for step in range(4)]
        if AVX512_VNNI:
            return _with_vnni(builder, sums, *steps)
        if AVX_VNNI:
            return _by_halves(builder, _with_vnni, sums, *steps)
        if AVX2:  # `small` is a constant wherever this is inlined, so only one of the two is kept
            kinds = (_by_halves(builder, dots, sums, *steps) for dots in (_small_with_avx2, _large_with_avx2))
            return builder.select(small, *kinds)
        return _plainly(builder, sums, *steps)

    return instruction(INTEGERS, (INTEGERS, codes, inputs, types.boolean), emit)


def _plainly(builder: Any, sums: Any, *steps: Any) -> Any:
    for codes, inputs in zip(steps[:4], steps[4:], strict=True):
        for shift in (0, 8, 16, 24):
            code = builder.lshr(builder.shl(codes, _all(codes, shift)), _all(codes, 24))
            factor = builder.ashr(builder.shl(inputs, _all(codes, shift)), _all(codes, 24))
            sums = builder.add(sums, builder.mul(code, factor))
    return sums


def _with_vnni(builder: Any, sums: Any, *steps: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    for codes, inputs in zip(steps[:4], steps[4:], strict=True):
        sums = call(builder, name, sums.type, sums, _as(builder, codes, _I8), _as(builder, inputs, _I8))
    return sums


def _small_with_avx2(builder: Any, sums: Any, *steps: Any) -> Any:
    a, b, c, d = (_pair_sums(builder, *pair) for pair in zip(steps[:4], steps[4:], strict=True))
    return _add_widened(builder, sums, builder.add(builder.add(a, b), builder.add(c, d)))


def _large_with_avx2(builder: Any, sums: Any, *steps: Any) -> Any:
    """Moves each code's sign to its input. Two products of at most 128 and 127 then fit in an int16."""
    for codes, inputs in zip(steps[:4], steps[4:], strict=True):
        signed = _as(builder, builder.xor(codes, _all(codes, -0x7F7F7F80)), _I8)
        sizes, factors = (
            call(builder, "llvm.x86.avx2.psign.b", signed.type, _as(builder, each, _I8), signed)
            for each in (signed, inputs)
        )
        sums = _add_widened(builder, sums, _pair_sums(builder, sizes, factors))
    return sums


def _pair_sums(builder: Any, codes: Any, inputs: Any) -> Any:
    operands = _as(builder, codes, _I8), _as(builder, inputs, _I8)
    return call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(_I16, 16), *operands)


def _add_widened(builder: Any, sums: Any, pairs: Any) -> Any:
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, _all(pairs, 1)))


@intrinsic
def look_up(_: Any, table: Any, indexes: Any) -> Any:
    """Replace each byte, which is below 16, by that entry of a table. `table` holds four copies of it."""

    def shuffle(builder: Any, table: Any, indexes: Any) -> Any:
        name = "llvm.x86.avx512.pshuf.b.512" if AVX512 else "llvm.x86.avx2.pshuf.b"
        table, indexes = _as(builder, table, _I8), _as(builder, indexes, _I8)
        if AVX2:
            return _as(builder, call(builder, name, table.type, table, indexes), _I32)
        found = indexes
        for entry in range(16):
            value = shuffled(builder, table, table, [entry] * table.type.count)
            found = builder.select(builder.icmp_unsigned("==", indexes, _all(indexes, entry)), value, found)
        return _as(builder, found, _I32)

    def emit(_: Any, builder: Any, *operands: Any) -> Any:
        return shuffle(builder, *operands) if AVX512 else _by_halves(builder, shuffle, *operands)

    return instruction(INTEGERS, (INTEGERS, INTEGERS), emit)


@intrinsic
def add_pair_products(_: Any, tile: Any, inputs: Any, stride: Any, pairs: Any) -> Any:
    """To each row of the tile, add its pair of inputs times each lane's pair of bfloat16: the second first.

    The instruction treats denormals as zero, so the caller must see that none arises.
    """

    def emit(_: Any, builder: Any, sums: Any, inputs: Any, stride: Any, pairs: Any) -> Any:
        for row in range(tile.count):
            at = builder.gep(inputs, [builder.mul(stride, stride.type(row))])
            words = [repeated(builder, builder.load(builder.gep(at, [_I32(i)]))) for i in range(PAIR_WORDS)]
            add = _add_pair_with_instruction if BFLOAT16_DOT else _add_pair
            sums = builder.insert_value(
                sums, add(builder, builder.extract_value(sums, row), pairs, *words), row
            )
        return sums

    return instruction(tile, (tile, inputs, types.int64, INTEGERS), emit)


def _add_pair(builder: Any, sums: Any, pairs: Any, first: Any, second: Any) -> Any:
    low, high = builder.shl(pairs, _all(pairs, 16)), builder.and_(pairs, _all(pairs, -1 << 16))
    for factor, weights in ((second, high), (first, low)):
        sums = fused(builder, builder.bitcast(factor, sums.type), builder.bitcast(weights, sums.type), sums)
    return sums


def _add_pair_with_instruction(builder: Any, sums: Any, pairs: Any, inputs: Any) -> Any:
    operands = (builder.bitcast(each, ir.VectorType(_Bfloat16(), 2 * LANES)) for each in (pairs, inputs))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *operands)


class _Bfloat16(ir.HalfType):
    """llvmlite lacks this type."""

    def __new__(cls) -> "_Bfloat16":
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def _by_halves(builder: Any, operation: Callable[..., Any], *vectors: Any) -> Any:
    """Apply an operation on 256 bits to both halves of the vectors."""
    halves = [
        operation(builder, *(shuffled(builder, vector, vector, lanes) for vector in vectors))
        for lanes in (range(LANES // 2), range(LANES // 2, LANES))
    ]
    return shuffled(builder, halves[0], halves[1], range(LANES))


def _as(builder: Any, vector: Any, element: Any) -> Any:
    count = vector.type.count * vector.type.element.width // element.width
    return builder.bitcast(vector, ir.VectorType(element, count))


def _all(like: Any, value: int) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)
