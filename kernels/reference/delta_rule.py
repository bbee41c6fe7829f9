"""The definition of the gated delta rule: a short convolution, then a memory that each token corrects."""

import torch
from torch import Tensor
from torch.nn import functional

from sameseed.kernels.operands import NONE, UNIT_LENGTH_EPS, DeltaRule, StateCache, StateMoves


def delta_rule(x: Tensor, rule: DeltaRule, moves: StateMoves, cache: StateCache, out: Tensor) -> None:
    inputs, beta_logits, steps = x.float().split([rule.channels, rule.value_heads, rule.value_heads], dim=1)
    decays = torch.exp(-rule.decay_rates * functional.softplus(steps + rule.step_biases))[..., None, None]
    betas = torch.sigmoid(beta_logits)[..., None, None]
    starts, saves = moves.token_starts.tolist(), moves.saves.tolist()
    for start, end, cell in zip(starts, starts[1:], moves.loads.tolist(), strict=False):
        recent, memory = (
            torch.zeros_like(part[0]) if cell == NONE else part[cell] for part in (cache.recent, cache.memory)
        )
        for token in range(start, end):
            span = torch.cat([recent, inputs[token, None]])
            query, key, value = _heads(functional.silu((span * rule.taps).sum(dim=0)), rule)
            recent, memory = span[1:], memory * decays[token]
            memory = memory + key.mT * (betas[token] * (value - key @ memory))
            out[token] = (query @ memory).flatten()
            if saves[token] != NONE:
                cache.recent[saves[token]], cache.memory[saves[token]] = recent, memory


def _heads(channels: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor, Tensor]:
    """Each value head's query, key and value, as a matrix of one row."""
    keyed, values = channels.tensor_split([2 * rule.key_heads * rule.key_size])
    keyed = keyed.view(2, rule.key_heads, 1, rule.key_size)
    queries, keys = keyed * torch.rsqrt(keyed.square().sum(dim=-1, keepdim=True) + UNIT_LENGTH_EPS)
    heads = torch.arange(rule.value_heads, device=channels.device)
    own = heads % rule.key_heads if rule.alternating else heads // (rule.value_heads // rule.key_heads)
    return queries[own] * rule.key_size**-0.5, keys[own], values.view(rule.value_heads, 1, -1)
