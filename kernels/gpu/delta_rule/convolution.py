"""All of the delta rule that does not wait for the token before: the convolution, the norms and the gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import CONVOLUTION_TOKENS, NONE, UNIT_LENGTH_EPS
from sameseed.kernels.gpu.launch import await_inputs, kernel, power_of_two, tiles_in
from sameseed.kernels.gpu.pointwise import grid, own_tile, times_sigmoid
from sameseed.kernels.gpu.segments import segment_of, tiles_in_segments
from sameseed.kernels.operands import DeltaRule, StateMoves

RECENT = tl.constexpr(CONVOLUTION_TOKENS.value - 1)
TOKENS = tl.constexpr(8)


def convolve(x: Tensor, rule: DeltaRule, moves: StateMoves, recent: Tensor) -> Tensor:
    """A float32 row for each token: unit queries and keys, values, betas, and decays."""
    sequences = len(moves.loads)
    # One program may save to a cell before another has loaded it, so all loads come first.
    loaded = recent.new_empty(sequences, RECENT.value * rule.channels)
    load_recent[grid(loaded)](recent, moves.loads, loaded, loaded.shape[1])
    out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    convolve_tile[tiles_in_segments(len(x), sequences, TOKENS.value), tiles_in(rule.channels, rule.key_size)](
        x, loaded, recent, rule.taps, rule.decay_rates, rule.step_biases, out,
        moves.token_starts, moves.saves, sequences,
        rule.channels, rule.key_heads, rule.key_size, power_of_two(rule.key_size),
        rule.value_heads, power_of_two(rule.value_heads), x.stride(0), rule.taps.stride(0), out.stride(0),
    )  # fmt: skip
    return out


@kernel(steady=("recent", "out"), early=True)
def load_recent(recent: tl.tensor, loads: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    await_inputs()
    sequence, column = own_tile()
    cell = tl.load(loads + sequence).to(tl.int64)
    value = tl.load(recent + cell * WIDTH + column, (column < WIDTH) & (cell != NONE), 0)
    tl.store(out + sequence * WIDTH + column, value, column < WIDTH)


@kernel(steady=("x", "loaded", "recent", "taps", "out"), early=True)
def convolve_tile(
    x: tl.tensor,
    loaded: tl.tensor,
    recent: tl.tensor,
    taps: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    out: tl.tensor,
    token_starts: tl.tensor,
    saves: tl.tensor,
    sequences: tl.tensor,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    TAPS_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    """Some tokens of a sequence, and one query or key head. The values are cut into pieces of that size."""
    await_inputs()
    sequence, start, tokens, first = segment_of(tl.program_id(0), token_starts, sequences, TOKENS)
    if first >= tokens:
        return
    index, piece = (first + tl.arange(0, TOKENS))[:, None], tl.program_id(1)
    token, real = (start + index).to(tl.int64), index < tokens
    x += token * X_STRIDE
    out += token * OUT_STRIDE
    if piece == 0:
        write_gates(x + CHANNELS, decay_rates, step_biases, out + CHANNELS, real, HEADS, HEADS_TILE)

    lane = tl.arange(0, SIZE_TILE)[None, :]
    channel = piece * SIZE + lane
    in_piece = (lane < SIZE) & (channel < CHANNELS)
    inside, cell = real & in_piece, tl.load(saves + token, real, NONE).to(tl.int64)
    loaded += (sequence.to(tl.int64) * RECENT + index) * CHANNELS + channel
    total = tl.full(inside.shape, 0, tl.float32)
    for tap in tl.static_range(CONVOLUTION_TOKENS):
        in_step = index + tap >= RECENT
        new = tl.load(x + (tap - RECENT) * X_STRIDE + channel, inside & in_step, 0).to(tl.float32)
        value = tl.where(in_step, new, tl.load(loaded + tap * CHANNELS, inside & ~in_step, 0))
        total += value * tl.load(taps + tap * TAPS_STRIDE + channel, in_piece, 0)
        if tap > 0:
            tl.store(recent + (cell * RECENT + tap - 1) * CHANNELS + channel, value, inside & (cell != NONE))

    total = times_sigmoid(total, total)
    if piece < 2 * KEY_HEADS:
        total *= tl.rsqrt(tl.sum(total * total, axis=1, keep_dims=True) + UNIT_LENGTH_EPS)
    tl.store(out + channel, total, inside)


@triton.jit
def write_gates(
    x: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    out: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_TILE: tl.constexpr,
) -> None:
    head = tl.arange(0, HEADS_TILE)[None, :]
    inside = real & (head < HEADS)
    tl.store(out + head, times_sigmoid(1.0, tl.load(x + head, inside, 0).to(tl.float32)), inside)
    step = tl.load(x + HEADS + head, inside, 0).to(tl.float32) + tl.load(step_biases + head, head < HEADS, 0)
    softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
    tl.store(out + HEADS + head, tl.exp(-tl.load(decay_rates + head, head < HEADS, 0) * softplus), inside)
