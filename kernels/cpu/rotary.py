"""Head norms, the rotary embedding and the write to the KV pages, whose layout `attention` describes."""

import math
from typing import Annotated, Any, NamedTuple

from numba import float32

from sameseed.kernels.cpu.attention import of_head
from sameseed.kernels.cpu.jit.launch import Floats, FloatTable, Integers, Weights
from sameseed.kernels.cpu.jit.memory import load_first, pointer_like, present, store_first, store_rounded
from sameseed.kernels.cpu.jit.vectors import LANES, at_least, at_most, full, inline, to_bits
from sameseed.kernels.cpu.rowwise import NormFields, normalize
from sameseed.kernels.operands import NONE, PAGE_TOKENS


class RotationFields:
    heads: int
    head_size: int
    rotation: FloatTable
    query_norm: Annotated[Any, NormFields]
    key_norm: Annotated[Any, NormFields]
    value_norm: Annotated[Any, NormFields]
    query_scales: Floats


class RotateAndStore(NamedTuple):
    qkv: FloatTable
    attention: Annotated[Any, RotationFields]
    positions: Integers
    places: Integers
    keys: Weights
    values: Weights
    largest: float  # float16 pages hold a larger number as this one


def rotate_and_store(a: RotateAndStore, first: int, last: int, scratch: Floats) -> None:
    """Each task handles one token."""
    heads, size, rotation = a.attention.heads, a.attention.head_size, a.attention.rotation
    kv_heads = (a.qkv.width // size - heads) // 2  # none, if the layer reads another's pages
    for token in range(first, last):
        if a.places[token] == NONE:
            continue
        for head in range(heads + kv_heads):
            x = a.qkv[token] + head * size
            norm = a.attention.query_norm if head < heads else a.attention.key_norm
            if present(norm.weight):
                normalize(x, size, norm, x)
            if present(rotation.data):
                _rotate(x, rotation.width // 2, rotation[a.positions[token]])
        if present(a.attention.query_scales):
            _scale(a.qkv[token], heads * size, a.attention.query_scales[a.positions[token]])
        page, offset = divmod(a.places[token], PAGE_TOKENS)
        for head in range(kv_heads):
            key = a.qkv[token] + (heads + head) * size
            value = key + kv_heads * size
            if present(a.attention.value_norm.weight):
                normalize(value, size, a.attention.value_norm, value)
            keys, values = of_head(a.keys, page, head), of_head(a.values, page, head)
            for i in range(0, size, LANES):
                part = load_first(value + i, size - i)
                if to_bits(part * 0 == 0) != (1 << LANES) - 1:
                    part, key[0] = full(0, float32), math.nan
                store_rounded(values + (i * PAGE_TOKENS + offset * LANES), _in_range(part, a.largest))
            rounded = pointer_like(scratch, keys)
            for i in range(0, size, LANES):
                store_rounded(rounded + i, _in_range(load_first(key + i, size - i), a.largest))
            for i in range(size):
                keys[i * PAGE_TOKENS + offset] = rounded[i]


@inline
def _in_range(x: Any, largest: float) -> Any:
    return at_most(at_least(x, -largest), largest)


@inline
def _scale(x: Any, width: int, factor: float) -> None:
    for i in range(0, width, LANES):
        store_first(x + i, load_first(x + i, width - i) * factor, width - i)


@inline
def _rotate(x: Any, half: int, rotation: Any) -> None:
    for i in range(0, half, LANES):
        left = half - i
        cos, sin = load_first(rotation + i, left), load_first(rotation + (half + i), left)
        low, high = load_first(x + i, left), load_first(x + (half + i), left)
        store_first(x + i, low * cos - high * sin, left)
        store_first(x + (half + i), high * cos + low * sin, left)
