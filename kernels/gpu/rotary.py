"""Head norms, the rotary embedding and the write to the KV pages, one program for each token."""

import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import INFINITY, NONE, PAGE_TOKENS
from sameseed.kernels.gpu.launch import await_inputs, kernel, power_of_two
from sameseed.kernels.operands import Attention, Batch, KVCache, Norm


def rotate_and_store(qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
    rotation, half = attention.rotation, attention.head_size // 2
    rotate_token[(len(qkv),)](
        qkv, cache.keys, cache.values, rotation, batch.positions, batch.places,
        *arguments_of(attention.query_norm), *arguments_of(attention.key_norm),
        attention.heads, power_of_two(attention.heads), attention.kv_heads, power_of_two(attention.kv_heads),
        half, power_of_two(half), qkv.stride(0), 0 if rotation is None else rotation.stride(0),
    )  # fmt: skip


def arguments_of(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)


@kernel(steady=("qkv", "keys", "values", "rotation", "query_weight", "key_weight"), early=True)
def rotate_token(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    places: tl.tensor,
    query_weight: tl.tensor,
    query_eps: tl.tensor,
    key_weight: tl.tensor,
    key_eps: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_TILE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    ROTATION_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    SIZE: tl.constexpr = 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    place = tl.load(places + token).to(tl.int64)
    if place == NONE:
        return
    position = tl.load(positions + token).to(tl.int64)
    lane = tl.arange(0, HALF_TILE)[None, :]
    qkv += token * QKV_STRIDE
    angles = position * ROTATION_STRIDE

    head = tl.arange(0, HEADS_TILE)[:, None]
    queries, inside = qkv + head * SIZE + lane, (head < HEADS) & (lane < HALF)
    move_heads(queries, queries, inside, None, lane, query_weight, query_eps, rotation, angles, HALF)

    head = tl.arange(0, KV_HEADS_TILE)[:, None]
    key, inside = qkv + (HEADS + head) * SIZE + lane, (head < KV_HEADS) & (lane < HALF)
    cached = ((place // PAGE_TOKENS * KV_HEADS + head) * PAGE_TOKENS + place % PAGE_TOKENS) * SIZE + lane
    value = key + KV_HEADS * SIZE
    low, high = tl.load(value, inside, 0).to(tl.float32), tl.load(value + HALF, inside, 0).to(tl.float32)
    finite = (tl.abs(low) < INFINITY) & (tl.abs(high) < INFINITY)
    move_heads(key, keys + cached, inside, finite, lane, key_weight, key_eps, rotation, angles, HALF)
    tl.store(values + cached, tl.where(finite, low, 0), inside)
    tl.store(values + cached + HALF, tl.where(finite, high, 0), inside)


@triton.jit
def move_heads(
    source: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    sound: tl.tensor,
    lane: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    angles: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """Copy heads, normalizing and rotating them. The pointers address each head's first half."""
    low = tl.load(source, inside, 0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1)[:, None] / (2 * HALF) + eps)
        low = low * scale * tl.load(weight + lane, lane < HALF, 0)
        high = high * scale * tl.load(weight + HALF + lane, lane < HALF, 0)
    if rotation is not None:
        cos = tl.load(rotation + angles + lane, lane < HALF, 0)
        sin = tl.load(rotation + angles + HALF + lane, lane < HALF, 0)
        low, high = low * cos - high * sin, high * cos + low * sin
    if sound is not None:
        low = tl.where(sound, low, float("nan"))
    tl.debug_barrier()  # several warps hold each element of a small tile: all must read before one writes
    tl.store(target, low, inside)
    tl.store(target + HALF, high, inside)
