"""Head norms, the rotary embedding and the write to the KV pages, one program for each token."""

import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import INFINITY, NONE, PAGE_TOKENS
from sameseed.kernels.gpu.launch import await_inputs, kernel, power_of_two, stride_of
from sameseed.kernels.operands import Attention, Batch, KVCache, Norm


def rotate_and_store(qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
    rotation, half = attention.rotation, attention.head_size // 2
    only_queries = qkv.shape[1] == attention.heads * attention.head_size
    heads_tile, kv_heads_tile = map(
        power_of_two, attention.unsharded or (attention.heads, attention.kv_heads)
    )
    rotate_token[(len(qkv),)](
        qkv, None if only_queries else cache.keys, cache.values, rotation, attention.query_scales,
        batch.positions, batch.places, *arguments_of(attention.query_norm), *arguments_of(attention.key_norm),
        *arguments_of(attention.value_norm),
        attention.heads, heads_tile, attention.kv_heads, kv_heads_tile,
        half, power_of_two(half), half if rotation is None else rotation.shape[1] // 2,
        qkv.stride(0), stride_of(rotation),
    )  # fmt: skip


def arguments_of(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)


@kernel(
    steady=("qkv", "keys", "values", "rotation", "query_weight", "key_weight", "value_weight"), early=True
)
def rotate_token(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotation: tl.tensor,
    query_scales: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    value_weight: tl.tensor,
    value_eps: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_TILE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
    TURNED: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    ROTATION_STRIDE: tl.constexpr,
) -> None:
    """A head is held as pairs of a low and a high dimension, of which the first `TURNED` are rotated."""
    await_inputs()
    SIZE: tl.constexpr = 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    place = tl.load(places + token).to(tl.int64)
    if place == NONE:
        return
    position = tl.load(positions + token).to(tl.int64)
    pair = tl.arange(0, HALF_TILE)[None, :]
    lane, gap = pair, HALF  # the low dimension, and how far on the high one is
    if TURNED < HALF:
        lane, gap = (
            tl.where(pair < TURNED, pair, pair + TURNED),
            tl.where(pair < TURNED, TURNED, HALF - TURNED),
        )
    qkv += token * QKV_STRIDE
    angles = position * ROTATION_STRIDE

    head = tl.arange(0, HEADS_TILE)[:, None]
    query, inside = qkv + head * SIZE + lane, (head < HEADS) & (pair < HALF)
    low, high = normalized(query, inside, pair, lane, gap, query_weight, query_eps, HALF)
    low, high = rotated(low, high, pair, rotation, angles, TURNED)
    if query_scales is not None:
        scale = tl.load(query_scales + position)
        low, high = low * scale, high * scale
    tl.debug_barrier()  # several warps hold each element of a small tile: all must read before one writes
    tl.store(query, low, inside)
    tl.store(query + gap, high, inside)

    if keys is not None:
        head = tl.arange(0, KV_HEADS_TILE)[:, None]
        key, inside = qkv + (HEADS + head) * SIZE + lane, (head < KV_HEADS) & (pair < HALF)
        cached = ((place // PAGE_TOKENS * KV_HEADS + head) * PAGE_TOKENS + place % PAGE_TOKENS) * SIZE + lane
        value = key + KV_HEADS * SIZE
        value_low, value_high = normalized(value, inside, pair, lane, gap, value_weight, value_eps, HALF)
        finite = (tl.abs(value_low) < INFINITY) & (tl.abs(value_high) < INFINITY)
        low, high = normalized(key, inside, pair, lane, gap, key_weight, key_eps, HALF)
        low, high = rotated(low, high, pair, rotation, angles, TURNED)
        tl.store(keys + cached, tl.where(finite, low, float("nan")), inside)
        tl.store(keys + cached + gap, high, inside)
        tl.store(values + cached, tl.where(finite, value_low, 0), inside)
        tl.store(values + cached + gap, tl.where(finite, value_high, 0), inside)


@triton.jit
def normalized(
    heads: tl.tensor,
    inside: tl.tensor,
    pair: tl.tensor,
    lane: tl.tensor,
    gap: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the low and the high dimensions. `heads` points to the low ones."""
    low = tl.load(heads, inside, 0).to(tl.float32)
    high = tl.load(heads + gap, inside, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1)[:, None] / (2 * HALF) + eps)
        low = low * scale * tl.load(weight + lane, pair < HALF, 0)
        high = high * scale * tl.load(weight + gap + lane, pair < HALF, 0)
    return low, high


@triton.jit
def rotated(
    low: tl.tensor,
    high: tl.tensor,
    pair: tl.tensor,
    rotation: tl.tensor,
    angles: tl.tensor,
    TURNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if rotation is not None:
        cos = tl.load(rotation + angles + pair, pair < TURNED, 1)
        sin = tl.load(rotation + angles + TURNED + pair, pair < TURNED, 0)
        low, high = low * cos - high * sin, high * cos + low * sin
    return low, high
