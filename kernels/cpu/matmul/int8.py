"""The matmul of integer-coded weights with inputs rounded to int8.

Each 32 inputs of a row get one scale. A block's dot product is an exact integer, whichever instruction
computes it. The blocks are then scaled and added in order, in float32.
"""

from typing import Annotated, Any, NamedTuple

from numba import float32, int32

from sameseed.kernels.cpu.jit.dots import add_byte_dots
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, IntegerTable
from sameseed.kernels.cpu.jit.memory import load, load_first, pointer_to, store, store_bytes, store_first
from sameseed.kernels.cpu.jit.processor import BYTE_DOT
from sameseed.kernels.cpu.jit.vectors import (
    LANES,
    at_least,
    convert,
    fma,
    full,
    greatest,
    inline,
    lane,
    reinterpret,
    total,
)
from sameseed.kernels.cpu.matmul.codes import Codes, expand_grids, has_offset, sixteen_codes
from sameseed.kernels.cpu.matmul.panels import Tiling, bias_at, place_of
from sameseed.kernels.quantized import WIDE_SPAN
from sameseed.kernels.rounding import INT8_GROUP, SMALLEST_PEAK

assert INT8_GROUP == WIDE_SPAN == 2 * LANES

# The words of a record, which holds one block of one row. A block's records are adjacent.
_SCALE = 0  # float32
_START = 1  # what the codes' `zero` adds to the dot product, negated
_SUM = 2  # float32: the sum of the rounded inputs, which multiplies the weights' offset
_INPUTS = 3  # int8, four to a word
RECORD = _INPUTS + WIDE_SPAN // 4

_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it rounds to an integer, in the low bits


class RoundInputs(NamedTuple):
    x: FloatTable
    records: IntegerTable  # [blocks, rows * RECORD]
    span: int
    zero: int


def round_inputs(a: RoundInputs, first: int, last: int, _: Floats) -> None:
    """Each task handles one row."""
    width = a.x.width
    for row in range(first, last):
        for start in range(0, width, WIDE_SPAN):
            low = load_first(a.x[row] + start, width - start)
            high = load_first(a.x[row] + (start + LANES), width - start - LANES)
            # Compared as bits, a NaN is the largest. It becomes the scale, and so reaches every output.
            sizes = at_least(reinterpret(low, int32) & 0x7FFFFFFF, reinterpret(high, int32) & 0x7FFFFFFF)
            peak = lane(reinterpret(full(greatest(sizes), int32), float32), 0)
            scale, inverse = peak / float32(127), float32(127) / peak if peak > SMALLEST_PEAK else float32(0)
            low, high = _rounded(low * inverse), _rounded(high * inverse)
            if a.span == WIDE_SPAN:
                record = a.records[start // WIDE_SPAN] + row * RECORD
                _write(record, low, scale, total(low + high), a.zero)
                store_bytes(record + (_INPUTS + 4), high)
            else:
                record = a.records[start // LANES] + row * RECORD
                _write(record, low, scale, total(low), a.zero)
                _write(record + a.records.stride, high, scale, total(high), a.zero)


@inline
def _rounded(x: Any) -> Any:
    return reinterpret(x + _ROUNDER, int32) - _ROUNDER_BITS


@inline
def _write(record: Any, inputs: Any, scale: float, inputs_sum: int, zero: int) -> None:
    floats = pointer_to(record, float32)
    floats[_SCALE], floats[_SUM], record[_START] = scale, float32(inputs_sum) * scale, -zero * inputs_sum
    store_bytes(record + _INPUTS, inputs)


class Matmul(NamedTuple):
    records: IntegerTable
    codes: Annotated[Any, Codes]
    bias: Floats
    out: FloatTable
    tiling: Annotated[Any, Tiling]


def matmul(a: Matmul, first: int, last: int, scratch: Floats) -> None:
    """Each task multiplies one block of rows by one panel."""
    for task in range(first, last):
        row, end, column, panel, _ = place_of(a, task, 1)
        rows, columns = end - row, a.out.width - column
        if not rows:
            continue
        scales, offsets, sums = expand_grids(a.codes, panel, scratch)
        for at in range(0, rows * LANES, LANES):
            store(sums + at, full(0, float32))
        operands = a.codes, a.codes.panels[panel], scales, offsets, a.records, row, rows, sums
        # Constant flags, so that each kind of matrix gets an inner loop without branches.
        if a.codes.small and not BYTE_DOT:
            _by_span(True, *operands)
        else:
            _by_span(False, *operands)
        bias = bias_at(a, column, panel)
        for offset in range(rows):
            store_first(a.out[row + offset] + column, load(sums + offset * LANES) + bias, columns)


@inline
def _by_span(small: bool, codes: Codes, *operands: Any) -> None:
    if codes.span == WIDE_SPAN:
        _multiply(small, True, codes, *operands)
    else:
        _multiply(small, False, codes, *operands)


@inline
def _multiply(
    small: bool,
    wide: bool,
    codes: Codes,
    words: Any,
    scales: Any,
    offsets: Any,
    records: Any,
    first_row: int,
    rows: int,
    sums: Any,
) -> None:
    """A block's codes are decoded once, and stay in registers while the rows pass."""
    for block in range(codes.blocks):
        low = sixteen_codes(codes, words, 2 * block if wide else block)
        high = sixteen_codes(codes, words, 2 * block + 1) if wide else low
        scale, first_record = load(scales + block * LANES), records[block] + first_row * RECORD
        for row in range(rows):
            record, at = first_record + row * RECORD, sums + row * LANES
            dots = add_byte_dots(full(record[_START], int32), low, record + _INPUTS, small)
            if wide:
                dots = add_byte_dots(dots, high, record + (_INPUTS + 4), small)
            store(at, fma(convert(dots, float32), scale * pointer_to(record, float32)[_SCALE], load(at)))
        if has_offset(codes):
            offset = load(offsets + block * LANES)
            for row in range(rows):
                record, at = pointer_to(first_record + row * RECORD, float32), sums + row * LANES
                store(at, fma(offset, record[_SUM], load(at)))
