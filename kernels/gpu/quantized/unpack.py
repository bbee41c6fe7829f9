"""Turns a tile of a quantized matrix into weights, in registers.

Triton leaves the result in the tensor cores' registers only if it is made from loads and constants alone.
That is why fields are split off by `join`, and never by a shift that comes from `arange`.
"""

import triton
import triton.language as tl

from sameseed.kernels.gpu.quantized.instructions import (
    chosen_bytes,
    filled,
    fma_of_halves,
    masked_into,
    twice,
)
from sameseed.kernels.gpu.quantized.layout import BLOCK, FLOAT8, INDEX, INT8, K_TILE, STEP

PAIRS = tl.constexpr(K_TILE.value // 2)


@triton.jit
def weights_at(
    codes: tl.tuple,
    scales: tl.tuple,
    offsets: tl.tuple,
    inputs: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[OUTPUTS, K_TILE] weights, from output `first` and input `start` on.

    Past the edges they are junk. Nothing is read beyond the block in which the `outputs` end.
    """
    KIND: tl.constexpr = codes[1]
    stored, end = codes[3], (outputs + BLOCK - 1) // BLOCK * BLOCK
    pairs = pairs_at(codes, stored, first, end, start, OUTPUTS)
    scale = product_at(scales, inputs, stored, first, end, start, OUTPUTS)
    offset = product_at(offsets, inputs, stored, first, end, start, OUTPUTS) if len(offsets) > 0 else None
    LEAST: tl.constexpr = (codes[2][0] & 255) - 128  # a table's first value
    if KIND == STEP and tl.float32 != DTYPE:
        weights = by_halves(pairs, scale, offset, LEAST, DTYPE)
    else:
        even, odd = values_of(pairs, KIND, LEAST) * scale, values_of(pairs >> 16, KIND, LEAST) * scale
        if offset is not None:
            even += offset
            odd += offset
        weights = tl.interleave(even, odd).to(DTYPE)
    return weights


@triton.jit
def pairs_at(
    codes: tl.tuple,
    stored: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """[OUTPUTS, PAIRS] words, each with the codes of two inputs in the low bits of its halves."""
    KIND: tl.constexpr = codes[1]
    WORDS: tl.constexpr = K_TILE // (8 if KIND <= INDEX else 4)
    output = tl.minimum(first + tl.arange(0, OUTPUTS), end - 1)[:, None]
    tile = codes[0] + stored.to(tl.int64) * WORDS * (start // K_TILE)
    words = tl.load(tile + (output * WORDS + tl.arange(0, WORDS)))
    if KIND == INDEX:
        words = tl.interleave(looked_up(words, codes[2]), looked_up(words >> 16, codes[2]))
    pairs = tl.interleave(words, words >> 8)
    if KIND == STEP:
        pairs = tl.interleave(pairs, pairs >> 4)
    return pairs.reshape(OUTPUTS, 4, PAIRS // 4).permute(0, 2, 1).reshape(OUTPUTS, PAIRS)


@triton.jit
def looked_up(indexes: tl.tensor, table: tl.tuple) -> tl.tensor:
    """For each of the four low nibbles, a byte with its value plus 128."""
    in_half = indexes & 0x7777
    low = chosen_bytes(filled(indexes, table[0]), filled(indexes, table[1]), in_half)
    high = chosen_bytes(filled(indexes, table[2]), filled(indexes, table[3]), in_half)
    return chosen_bytes(low, high, (indexes >> 1) & 0x4444 | 0x3210)


@triton.jit
def by_halves(
    pairs: tl.tensor, scale: tl.tensor, offset: tl.tensor, LEAST: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Two 16-bit weights for each instruction, with the scale and the offset rounded to that type."""
    # Set into the last bits of this float, a code is added to it, and needs no conversion.
    BASE: tl.constexpr = 128 if tl.bfloat16 == DTYPE else 1024
    # Codes with an offset are centred, or its rounding error would be large beside the weights.
    START: tl.constexpr = LEAST if offset is None else -8
    addend = filled(pairs, 0) if offset is None else twice(offset + (LEAST - START) * scale, DTYPE)
    raised = masked_into(pairs, filled(pairs, 0x000F000F), filled(pairs, word_of(BASE, DTYPE)))
    one, lowering = filled(pairs, word_of(1, DTYPE)), filled(pairs, word_of(START - BASE, DTYPE))
    weights = fma_of_halves(fma_of_halves(raised, one, lowering, DTYPE), twice(scale, DTYPE), addend, DTYPE)
    return halves(weights).reshape(pairs.shape[0], K_TILE).to(DTYPE, bitcast=True)


@triton.constexpr_function
def word_of(value: int, dtype: tl.dtype) -> int:
    """`twice`, for a whole number that the type holds exactly, and that is not zero."""
    digits, exponent = dtype.fp_mantissa_width, abs(value).bit_length() - 1
    fraction = (abs(value) << digits >> exponent) - (1 << digits)
    return int((value < 0) << 15 | (exponent + dtype.exponent_bias) << digits | fraction) * 0x10001


@triton.jit
def halves(words: tl.tensor) -> tl.tensor:
    """Along a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def values_of(fields: tl.tensor, KIND: tl.constexpr, LEAST: tl.constexpr) -> tl.tensor:
    """In float32, from the low bits of each field."""
    if KIND == FLOAT8:  # by its bits, since Ampere has no such type
        tiny = ((fields << 24) >> 4 & filled(fields, 0x87F00000)).to(tl.float32, bitcast=True)
        values = tiny * 2.0**120
    else:
        if KIND == INT8:
            fields ^= 128
        raised = (fields & (15 if KIND == STEP else 255) | 0x4B000000).to(tl.float32, bitcast=True)
        values = raised - (2.0**23 - (LEAST if KIND == STEP else -128))
    return values


@triton.jit
def product_at(
    grids: tl.tuple,
    inputs: tl.tensor,
    stored: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    """The product of one or two grids, for each pair. The compiler works it out once for each group."""
    product = grid_at(grids[0][0], grids[0][1], inputs, stored, first, end, start, OUTPUTS)
    if len(grids) > 1:
        product *= grid_at(grids[1][0], grids[1][1], inputs, stored, first, end, start, OUTPUTS)
    return product


@triton.constexpr_function
def cells_in_tile(span: int) -> int:
    """A cell is as many inputs as are sure to be in one group: the span's largest power of two."""
    return max(1, int(K_TILE.value) // (span & -span))


@triton.jit
def grid_at(
    values: tl.tensor,
    SPAN: tl.constexpr,
    inputs: tl.tensor,
    stored: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    CELLS: tl.constexpr = cells_in_tile(SPAN)
    TYPE: tl.constexpr = values.dtype.element_ty
    group = tl.minimum(start + tl.arange(0, CELLS) * (K_TILE // CELLS), inputs - 1) // SPAN
    pair = tl.minimum(first // 2 + tl.arange(0, OUTPUTS // 2), end // 2 - 1)[:, None]
    pair += group[None, :] * (stored // 2)
    if tl.float32 == TYPE:
        both = tl.join(tl.load(values + 2 * pair), tl.load(values + 2 * pair + 1))
    else:  # as words, since less than 4 bytes cannot be fetched ahead
        words = tl.load(values.to(tl.pointer_type(tl.int32)) + pair)
        both = halves(words).to(TYPE, bitcast=True).to(tl.float32)
    cells = both.reshape(OUTPUTS // BLOCK, 8, CELLS, 2).permute(0, 3, 1, 2).reshape(OUTPUTS, CELLS, 1)
    return cells.broadcast_to(OUTPUTS, CELLS, PAIRS // CELLS).reshape(OUTPUTS, PAIRS)
