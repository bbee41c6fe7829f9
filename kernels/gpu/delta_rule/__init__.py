"""The gated delta rule: `convolution` prepares all tokens at once, and `recurrence` takes them in turn."""

import torch
from torch import Tensor

from sameseed.kernels.gpu.delta_rule.convolution import convolve
from sameseed.kernels.gpu.delta_rule.recurrence import SLICE, recur
from sameseed.kernels.gpu.launch import tiles_in
from sameseed.kernels.operands import CONVOLUTION_TOKENS, DeltaRule, StateCache, StateMoves


def state_cache(cells: int, rule: DeltaRule, device: torch.device) -> StateCache:
    """Each slice of a head's values is contiguous, since a program holds one."""
    slices = tiles_in(rule.value_size, SLICE.value)
    return StateCache(
        torch.empty(cells, CONVOLUTION_TOKENS - 1, rule.channels, device=device),
        torch.empty(cells, rule.value_heads, slices, rule.key_size, SLICE.value, device=device),
    )


def delta_rule(x: Tensor, rule: DeltaRule, moves: StateMoves, cache: StateCache, out: Tensor) -> None:
    recur(convolve(x, rule, moves, cache.recent), rule, moves, cache.memory, out)
