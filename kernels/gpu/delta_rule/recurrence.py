"""The delta rule's memory, token by token. Prompts and replies run the same loop, on a float32 state.

The columns of a head's memory never meet. So one warp holds a slice of them in registers for a whole chunk,
and waits for no other: a single prompt on 32 heads of 128 gives 512 programs.
"""

import triton.language as tl
from torch import Tensor

from sameseed.kernels.gpu.constants import NONE
from sameseed.kernels.gpu.launch import await_inputs, kernel, power_of_two
from sameseed.kernels.operands import DeltaRule, StateMoves

SLICE = tl.constexpr(8)  # it fixes the order of the sums, so nothing of the step or the card may enter
STAGES = tl.constexpr(6)  # tokens whose inputs are on their way


def recur(x: Tensor, rule: DeltaRule, moves: StateMoves, memory: Tensor, out: Tensor) -> None:
    """`x` is the result of `convolve`."""
    recur_slice[memory.shape[2], rule.value_heads, len(moves.loads)](
        x, memory, out, moves.token_starts, moves.loads, moves.saves,
        rule.key_heads, rule.value_heads, rule.alternating,
        rule.key_size, power_of_two(rule.key_size), rule.value_size, x.stride(0), out.stride(0),
    )  # fmt: skip


@kernel(steady=("x", "memory", "out"), warps=1, early=True)
def recur_slice(
    x: tl.tensor,
    memory: tl.tensor,
    out: tl.tensor,
    token_starts: tl.tensor,
    loads: tl.tensor,
    saves: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    ALTERNATING: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    own_slice, head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, end = tl.load(token_starts + sequence), tl.load(token_starts + sequence + 1)
    if start == end:
        return
    SLICES: tl.constexpr = (VALUE_SIZE + SLICE - 1) // SLICE
    CELL: tl.constexpr = HEADS * SLICES * KEY_SIZE * SLICE
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    BETAS: tl.constexpr = 2 * KEYS + HEADS * VALUE_SIZE
    lane, column = tl.arange(0, KEY_TILE), own_slice * SLICE + tl.arange(0, SLICE)
    in_key, in_value = lane < KEY_SIZE, column < VALUE_SIZE
    key_head = head % KEY_HEADS if ALTERNATING else head // (HEADS // KEY_HEADS)
    key_lanes, value_lanes = key_head * KEY_SIZE + lane, head * VALUE_SIZE + column

    memory += ((head * SLICES + own_slice) * KEY_SIZE + lane[:, None]) * SLICE + tl.arange(0, SLICE)[None, :]
    cell = tl.load(loads + sequence).to(tl.int64)
    state = tl.load(memory + cell * CELL, in_key[:, None] & (cell != NONE), 0)
    x += start.to(tl.int64) * X_STRIDE
    out += start.to(tl.int64) * OUT_STRIDE
    for token in tl.range(start, end, num_stages=STAGES):
        query = tl.load(x + key_lanes, in_key, 0)[:, None]
        key = tl.load(x + KEYS + key_lanes, in_key, 0)[:, None]
        value = tl.load(x + 2 * KEYS + value_lanes, in_value, 0)
        beta, decay = tl.load(x + BETAS + head), tl.load(x + BETAS + HEADS + head)
        cell = tl.load(saves + token).to(tl.int64)

        state *= decay
        correction = beta * (value - tl.sum(key * state, axis=0))
        state = tl.fma(key, correction[None, :], state)
        tl.store(out + value_lanes, tl.sum(query * state, axis=0) * KEY_SIZE**-0.5, in_value)
        tl.store(memory + cell * CELL, state, in_key[:, None] & (cell != NONE))
        x += X_STRIDE
        out += OUT_STRIDE
