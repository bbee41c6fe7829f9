"""Tests RoPE, the KV write and attention together, since each kernel set has its own page layout."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import NONE, PAGE_TOKENS, Attention, Batch
from sameseed.workers.check.trial import Trial, batch_of, indexes, moved, unwritten

SEQUENCES = 3


@dataclass(frozen=True)
class Token:
    sequence: int
    position: int


class AttentionTrial(Trial):
    """Its rows are the last tokens of a few sequences. Each run of consecutive rows becomes one chunk."""

    name = "attention"

    def draw_inputs(self) -> None:
        shape, chunk = self.shape, -(-self.rows // SEQUENCES)
        lengths = [shape.context, self.pick.randint(1, shape.context // 2 + 1), chunk]
        self.tokens = [Token(s, p) for s, length in enumerate(lengths) for p in range(length)]
        self.asked = [i for i, t in enumerate(self.tokens) if t.position >= lengths[t.sequence] - chunk]
        self.rows = len(self.asked)
        self.page_starts = [0, *accumulate(-(-length // PAGE_TOKENS) for length in lengths)]
        self.pages = self.pick.sample(range(self.page_starts[-1] + 2), self.page_starts[-1])
        width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
        self.qkv = self.normal(len(self.tokens), width, dtype=self.activations)
        self.attention = self.draw_attention(max(lengths))

    def precision_on(self, kernels: Kernels) -> torch.dtype:
        return kernels.cache_dtype(self.activations)

    def draw_attention(self, positions: int) -> Attention:
        size = self.shape.head_size
        angles = self.normal(positions, size // 2, scale=3)
        return Attention(
            self.shape.heads,
            self.shape.kv_heads,
            size,
            scale=1.5 * size**-0.5,  # sharp enough that one wrong key shows
            rotation=torch.cat([angles.cos(), angles.sin()], dim=1),
            query_norm=self.norm(size),
            key_norm=self.norm(size),
        )

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        attention, asked = moved(self.attention, kernels), [self.asked[row] for row in rows]
        cache = kernels.kv_cache(
            len(self.pages) + 2,
            attention.kv_heads,
            attention.head_size,
            kernels.cache_dtype(self.activations),
        )
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
        if past := self.before(asked):
            kernels.rotate_and_store(
                batch_of(kernels, self.qkv, past, 0), attention, self.batch(kernels, past, 0), cache
            )
        qkv, batch = batch_of(kernels, self.qkv, asked, padding), self.batch(kernels, asked, padding)
        out = unwritten(kernels, len(qkv), attention.heads * attention.head_size, dtype=self.activations)
        kernels.rotate_and_store(qkv, attention, batch, cache)
        kernels.attend(qkv, attention, batch, cache, out)
        return [out]

    def before(self, asked: list[int]) -> list[int]:
        """The tokens outside the batch that its rows attend to."""
        last = {self.tokens[index].sequence: index for index in sorted(asked)}
        return sorted(
            {i for i, token in enumerate(self.tokens) if i < last.get(token.sequence, 0)} - set(asked)
        )

    def batch(self, kernels: Kernels, chosen: list[int], padding: int) -> Batch:
        tokens = [self.tokens[index] for index in chosen]
        starts = [
            i for i, t in enumerate(tokens) if i == 0 or tokens[i - 1] != Token(t.sequence, t.position - 1)
        ]
        return Batch(
            tokens=indexes(kernels, [0] * (len(tokens) + padding)),
            positions=indexes(kernels, [token.position for token in tokens] + [0] * padding),
            places=indexes(kernels, [self.place(token) for token in tokens] + [NONE] * padding),
            token_starts=indexes(kernels, starts + [len(tokens)] * (1 + padding)),
            page_starts=indexes(
                kernels, [self.page_starts[tokens[i].sequence] for i in starts] + [0] * padding
            ),
            pages=indexes(kernels, self.pages),
        )

    def place(self, token: Token) -> int:
        page, offset = divmod(token.position, PAGE_TOKENS)
        return self.pages[self.page_starts[token.sequence] + page] * PAGE_TOKENS + offset


class WindowTrial(AttentionTrial):
    name = "windowed attention"

    def draw_attention(self, positions: int) -> Attention:
        shape, window = self.shape, self.pick.randint(1, positions // 2 + 1)
        return Attention(shape.heads, shape.kv_heads, shape.head_size, 2 * shape.head_size**-0.5, window, 3.0)
