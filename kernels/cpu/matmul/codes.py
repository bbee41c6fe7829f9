"""Quantized weights in panels of 16 outputs, and how the kernels decode them.

A panel is a row of vectors. Each lane is an output, and its word holds the codes of four consecutive inputs.
With 4-bit codes, the bytes' high halves hold the next four. Once decoded, a code is an unsigned byte: its
value plus the matrix's `zero`.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from numba import float32, int32
from torch import Tensor
from torch.nn import functional

from sameseed.kernels.cpu.jit.dots import SMALL_CODES, look_up
from sameseed.kernels.cpu.jit.launch import ByteTable, Integers, IntegerTable
from sameseed.kernels.cpu.jit.memory import (
    BFLOAT16,
    FLOAT16,
    load,
    pointer_to,
    prefetch,
    present,
    store,
    widen,
)
from sameseed.kernels.cpu.jit.vectors import LANES, convert, inline, reinterpret, where
from sameseed.kernels.quantized import NARROW_SPAN, WIDE_SPAN, Coding, Grid, Quantized

_NIBBLES = 0x0F0F0F0F
_AHEAD = 64 * LANES  # how far ahead to prefetch, in 32-bit words
_GRID_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class PackedGrid(NamedTuple):
    panels: ByteTable
    kind: int  # an index into _GRID_TYPES
    blocks: int  # that share one value


class Product(NamedTuple):
    first: Annotated[Any, PackedGrid]
    second: Annotated[Any, PackedGrid]


class Codes(NamedTuple):
    """A block is `span` inputs, within which no scale or offset changes."""

    panels: IntegerTable
    table: Integers  # absent for 8-bit codes
    zero: int
    small: bool  # whether every decoded code is below SMALL_CODES
    float8: bool  # the bytes are e4m3 numbers, and `zero` is unused
    span: int
    blocks: int
    scale: Annotated[Any, Product]
    offset: Annotated[Any, Product]


def pack_codes(weight: Quantized, packed: Coding, empty: Callable[..., Tensor]) -> Codes:
    """`packed` is the weight's coding with its grids already in panels."""
    (outputs, inputs), table, codes = weight.shape, weight.coding.table, weight.codes.view(torch.uint8)
    zero, small = _zero_and_size(weight)
    if weight.codes.dtype == torch.int8:
        codes = codes + zero  # it wraps, which makes a negative value come out right
    if outputs % LANES or inputs % WIDE_SPAN:
        codes = functional.pad(codes, (0, -inputs % WIDE_SPAN, 0, -outputs % LANES))
    if table:
        codes = codes.reshape(len(codes), -1, 2, 4)
        codes = codes[:, :, 0] | codes[:, :, 1] << 4
    words = codes.contiguous().view(torch.int32).view(len(codes) // LANES, LANES, -1).mT
    panels = empty(*words.shape, dtype=torch.int32).copy_(words).flatten(1)

    span = NARROW_SPAN if any(grid.span == NARROW_SPAN for grid in packed.grids) else WIDE_SPAN
    entries = torch.tensor([value + zero for value in table] * 4, dtype=torch.uint8)
    scale, offset = (_product(grids, span) for grids in (packed.scale, packed.offset))
    blocks, lookup = -(-inputs // span), entries.view(torch.int32) if table else None
    return Codes(panels, lookup, zero, small, not weight.is_integer, span, blocks, scale, offset)


def _zero_and_size(weight: Quantized) -> tuple[int, bool]:
    if weight.is_integer:
        values = weight.coding.table or [int(end) for end in weight.codes.aminmax()]
        lowest, highest = min(*values, 0), max(values)
        if highest - lowest < SMALL_CODES:
            return -lowest, True
    return 128, False


def _product(grids: tuple[Grid, ...], span: int) -> Product:
    packed = [
        PackedGrid(grid.values.view(torch.uint8), _GRID_TYPES.index(grid.values.dtype), -(-grid.span // span))
        for grid in grids
    ]
    return Product(*packed, *[None] * (2 - len(packed)))


@inline
def sixteen_codes(codes: Codes, words: Any, index: int) -> Any:
    """The decoded codes of a panel's inputs from 16 * index on, as four vectors."""
    if not present(codes.table):
        at = words + index * 4 * LANES
        for line in range(4):
            prefetch(at + (line * LANES + _AHEAD))
        return load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES)
    at, table = words + index * 2 * LANES, load(codes.table)
    for line in range(2):
        prefetch(at + (line * LANES + _AHEAD))
    first, second = load(at), load(at + LANES)
    return (
        look_up(table, first & _NIBBLES),
        look_up(table, (first >> 4) & _NIBBLES),
        look_up(table, second & _NIBBLES),
        look_up(table, (second >> 4) & _NIBBLES),
    )


@inline
def has_offset(codes: Codes) -> Any:
    return present(codes.offset.first.panels.data)


def grid_floats(codes: Codes) -> int:
    """The scratch memory that `expand_grids` takes."""
    return 2 * codes.blocks * LANES


@inline
def expand_grids(codes: Codes, panel: int, scratch: Any) -> tuple[Any, Any, Any]:
    """Write a vector of scales and of offsets for each block. Returns them, and the rest of the scratch."""
    size = codes.blocks * LANES
    for index in range(2 if has_offset(codes) else 1):
        product = codes.offset if index else codes.scale
        for factor in range(2 if present(product.second.panels.data) else 1):
            _expand(product.second if factor else product.first, panel, scratch + index * size, size, factor)
    return scratch, scratch + size, scratch + 2 * size


@inline
def _expand(grid: PackedGrid, panel: int, out: Any, size: int, multiply: int) -> None:
    values, kind, group, left = grid.panels[panel], grid.kind, 0, grid.blocks
    for at in range(0, size, LANES):
        if kind == 1:
            value = widen(pointer_to(values, FLOAT16) + group)
        elif kind == 2:
            value = widen(pointer_to(values, BFLOAT16) + group)
        else:
            value = widen(pointer_to(values, float32) + group)
        store(out + at, load(out + at) * value if multiply else value)
        left -= 1
        if not left:
            prefetch(values + (grid.panels.stride + group * (2 if kind else 4)))  # the next panel's
            group, left = group + LANES, grid.blocks


def dequantize_floats(codes: Codes, panels: int) -> int:
    """The scratch memory that `dequantize` takes."""
    return grid_floats(codes) + panels * codes.blocks * codes.span * LANES


@inline
def dequantize(codes: Codes, first: int, panels: int, scratch: Any) -> int:
    """Write panels to the start of the scratch memory, a vector for each input. Returns a panel's size."""
    size, at = codes.blocks * codes.span * LANES, scratch
    for panel in range(first, first + panels):
        scales, offsets, _ = expand_grids(codes, panel, scratch + panels * size)
        for index in range(codes.blocks * codes.span // 16):
            block = (index if codes.span == NARROW_SPAN else index >> 1) * LANES
            scale = load(scales + block)
            for words in sixteen_codes(codes, codes.panels[panel], index):
                for shift in range(0, 32, 8):
                    code = (words >> shift) & 0xFF
                    weight = (_float8(code) if codes.float8 else convert(code - codes.zero, float32)) * scale
                    store(at, weight + load(offsets + block) if has_offset(codes) else weight)
                    at = at + LANES
    return size


@inline
def _float8(code: Any) -> Any:
    """An e4m3 number has a sign, four bits of exponent with a bias of 7, and three of mantissa."""
    size = code & 0x7F
    subnormal = reinterpret(convert(size, float32) * 2.0**-9, int32)
    return reinterpret(where(size < 8, subnormal, (size << 20) + (120 << 23)) | (code >> 7 << 31), float32)
