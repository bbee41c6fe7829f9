"""Tests RoPE, the KV write and attention together, since each kernel set has its own page layout."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import NONE, PAGE_TOKENS, Attention, Batch, KVCache
from sameseed.workers.check.sequences import SequenceTrial, Token
from sameseed.workers.check.trial import batch_of, indexes, moved, unwritten


class AttentionTrial(SequenceTrial):
    name = "attention"
    shares_cache = False  # whether a second layer, with queries only, reads the cache too

    def draw_inputs(self) -> None:
        shape, lengths = self.shape, self.draw_sequences()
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
        if past := sorted(set(self.up_to(asked)) - set(asked)):
            kernels.rotate_and_store(
                batch_of(kernels, self.qkv, past, 0), attention, self.batch(kernels, past, 0), cache
            )
        qkv, batch = batch_of(kernels, self.qkv, asked, padding), self.batch(kernels, asked, padding)
        queries = qkv[:, : attention.heads * attention.head_size].clone()
        results = [self.attended(kernels, qkv, attention, batch, cache)]
        if self.shares_cache:
            results.append(self.attended(kernels, queries, attention, batch, cache))
        return results

    def attended(
        self, kernels: Kernels, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache
    ) -> Tensor:
        out = unwritten(kernels, len(qkv), attention.heads * attention.head_size, dtype=self.activations)
        kernels.rotate_and_store(qkv, attention, batch, cache)
        kernels.attend(qkv, attention, batch, cache, out)
        return out

    def batch(self, kernels: Kernels, chosen: list[int], padding: int) -> Batch:
        tokens = [self.tokens[index] for index in chosen]
        starts = self.chunk_starts(chosen)
        return Batch(
            tokens=indexes(kernels, [0] * (len(tokens) + padding)),
            positions=indexes(kernels, [token.position for token in tokens] + [0] * padding),
            places=indexes(kernels, [self.place(token) for token in tokens] + [NONE] * padding),
            token_starts=indexes(kernels, starts + [len(tokens)] * (1 + padding)),
            page_starts=indexes(
                kernels, [self.page_starts[tokens[i].sequence] for i in starts] + [0] * padding
            ),
            pages=indexes(kernels, self.visible_pages(tokens)),
        )

    def visible_pages(self, tokens: list[Token]) -> list[int]:
        """All pages, with NONE for those that lie before the window of every token."""
        pages, window = list(self.pages), self.attention.window
        for sequence, first in enumerate(self.page_starts[:-1] if window else ()):
            oldest = min((token.position for token in tokens if token.sequence == sequence), default=0)
            gone = max(oldest - window + 1, 0) // PAGE_TOKENS
            pages[first : first + gone] = [NONE] * gone
        return pages

    def place(self, token: Token) -> int:
        page, offset = divmod(token.position, PAGE_TOKENS)
        return self.pages[self.page_starts[token.sequence] + page] * PAGE_TOKENS + offset


class WindowTrial(AttentionTrial):
    name = "windowed attention"

    def draw_attention(self, positions: int) -> Attention:
        shape, window = self.shape, self.pick.randint(1, positions // 2 + 1)
        return Attention(shape.heads, shape.kv_heads, shape.head_size, 2 * shape.head_size**-0.5, window, 3.0)


class SinkTrial(AttentionTrial):
    """Also the rest of what only some families have: partial RoPE, a value norm, and a shared cache."""

    name = "attention with sinks"
    shares_cache = True

    def draw_attention(self, positions: int) -> Attention:
        size = self.shape.head_size
        angles = self.normal(positions, size // 6 + 1, scale=3)
        return replace(
            super().draw_attention(positions),
            rotation=torch.cat([angles.cos(), angles.sin()], dim=1),
            value_norm=self.norm(size),
            query_scales=1 + self.normal(positions, scale=0.2),
            sinks=2 + self.normal(self.shape.heads, scale=2),
        )
