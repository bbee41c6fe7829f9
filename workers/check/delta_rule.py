"""A trial of the gated delta rule. Each chunk starts from a state that an earlier call saved."""

from dataclasses import replace

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import CONVOLUTION_TOKENS, NONE, DeltaRule, StateCache, StateMoves
from sameseed.workers.check.sequences import SequenceTrial
from sameseed.workers.check.trial import batch_of, indexes, moved, unwritten

LONGEST = 200  # the reference takes one token at a time
LARGEST_HEAD = 128


class DeltaRuleTrial(SequenceTrial):
    name = "delta rule"

    def draw_inputs(self) -> None:
        shape = self.shape = replace(self.shape, context=min(self.shape.context, LONGEST))
        self.draw_sequences()
        key_size = min(shape.head_size, LARGEST_HEAD)
        value_size = self.pick.choice([key_size, key_size // 2 + 3])
        channels = 2 * shape.kv_heads * key_size + shape.heads * value_size
        self.rule = DeltaRule(
            key_heads=shape.kv_heads,
            value_heads=shape.heads,
            key_size=key_size,
            value_size=value_size,
            alternating=self.pick.random() < 0.5,
            taps=self.normal(CONVOLUTION_TOKENS, channels, scale=2),
            decay_rates=torch.exp(self.normal(shape.heads) - 3),
            step_biases=self.normal(shape.heads),
        )
        self.x = self.normal(len(self.tokens), channels + 2 * shape.heads, dtype=self.activations, scale=3)
        self.x[::7, -1], self.x[3::7, -1] = 200, -200  # their exponentials overflow

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        asked = [self.asked[row] for row in rows]
        firsts = [asked[row] for row in self.chunk_starts(asked)]
        cells = {first - 1: cell for cell, first in enumerate(firsts) if self.tokens[first].position}
        cache = kernels.state_cache(len(firsts), self.rule)
        cache.recent.fill_(torch.nan)
        cache.memory.fill_(torch.nan)
        if past := self.up_to(firsts):
            self.advance(kernels, cache, past, 0, loads={}, saves=cells)
        # Each chunk's first token overwrites the cell that it loaded, which its later tokens must not notice.
        saves = {first: cell for cell, first in enumerate(firsts)}
        return [self.advance(kernels, cache, asked, padding, cells, saves)]

    def advance(
        self,
        kernels: Kernels,
        cache: StateCache,
        chosen: list[int],
        padding: int,
        loads: dict[int, int],
        saves: dict[int, int],
    ) -> Tensor:
        """`loads` and `saves` give a cell for the state after a token."""
        rule, starts = moved(self.rule, kernels), self.chunk_starts(chosen)
        moves = StateMoves(
            token_starts=indexes(kernels, starts + [len(chosen)] * (1 + padding)),
            loads=indexes(kernels, [loads.get(chosen[row] - 1, NONE) for row in starts] + [NONE] * padding),
            saves=indexes(kernels, [saves.get(index, NONE) for index in chosen] + [NONE] * padding),
        )
        x = batch_of(kernels, self.x, chosen, padding)
        out = unwritten(kernels, len(x), rule.value_heads * rule.value_size, dtype=self.activations)
        kernels.delta_rule(x, rule, moves, cache, out)
        return out
