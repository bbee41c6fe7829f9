"""Turns plans into the kernels' operands, in buffers that never move, so that a graph can read them."""

from array import array
from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from sameseed.kernels.operands import (
    ADAPTER_BLOCK,
    NONE,
    PAGE_TOKENS,
    AdapterBlocks,
    Batch,
    Commits,
    Rows,
    StateMoves,
    blocks_for,
    pages_for,
)
from sameseed.workers.model.blocks.base import Inputs
from sameseed.workers.running.adapter_blocks import in_blocks
from sameseed.workers.running.transfers import upload
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.steps import Chunk, SamplerPlan

Layout = dict[str, tuple[int, int]]  # each column's length, and the value that pads it


class _Buffer:
    """Named columns of integers, followed by a heap for lists of any length. One copy uploads them all."""

    def __init__(self, largest: Layout, heap_words: int, device: torch.device) -> None:
        *starts, self._heap_start = accumulate((length for length, _ in largest.values()), initial=0)
        self._starts = dict(zip(largest, starts, strict=True))
        self._host = np.zeros(self._heap_start + heap_words, np.int32)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self.heap = self._device[self._heap_start :]

    def column(self, name: str, length: int) -> Tensor:
        return self._device.narrow(0, self._starts[name], length)

    def columns(self, layout: Layout) -> dict[str, Tensor]:
        return {name: self.column(name, length) for name, (length, _) in layout.items()}

    def write(self, layout: Layout, columns: defaultdict[str, list[int]], heap: "array[int]") -> None:
        for name, (length, padding) in layout.items():
            values, start = columns[name], self._starts[name]
            self._host[start : start + length] = values + [padding] * (length - len(values))
        end = self._heap_start + len(heap)
        self._host[self._heap_start : end] = np.frombuffer(heap, np.int32)
        upload(self._host[:end], self._device)


class ForwardInputs:
    """`tokens` and `sequences` are the sizes that kernels are launched with. A smaller plan is padded."""

    def __init__(self, sizes: Sizes, cache_kinds: Collection[int | None], device: torch.device) -> None:
        self._windows, self._has_states = (
            [kind for kind in cache_kinds if kind is not None],
            None in cache_kinds,
        )
        largest = self._layout(sizes.step_tokens, sizes.slots)
        self._buffer = _Buffer(largest, len(self._windows) * sizes.slots * pages_for(sizes.context), device)

    def _layout(self, tokens: int, sequences: int, real_tokens: int = 0) -> Layout:
        layout = {
            "tokens": (tokens, 0),
            "positions": (tokens, 0),
            "token_starts": (sequences + 1, real_tokens),
            "unknown_tokens": (sequences, 0),
            "sampled_rows": (sequences, 0),
        }
        for window in self._windows:
            layout |= {f"places {window}": (tokens, NONE), f"page_starts {window}": (sequences, 0)}
        return layout | ({"loads": (sequences, NONE), "saves": (tokens, NONE)} if self._has_states else {})

    def operands(self, tokens: int, sequences: int) -> Inputs:
        columns = self._buffer.columns(self._layout(tokens, sequences))
        batches = {
            window: Batch(
                tokens=columns["tokens"],
                positions=columns["positions"],
                places=columns[f"places {window}"],
                token_starts=columns["token_starts"],
                page_starts=columns[f"page_starts {window}"],
                pages=self._buffer.heap,
            )
            for window in self._windows
        }
        if not self._has_states:
            return Inputs(batches)
        return Inputs(batches, StateMoves(columns["token_starts"], columns["loads"], columns["saves"]))

    def load(self, chunks: list[Chunk], tokens: int, sequences: int, sampled: Tensor) -> None:
        """`sampled` holds the last step's tokens, which the host may not have seen yet."""
        columns: defaultdict[str, list[int]] = defaultdict(list)
        heap = array("i")
        for chunk in chunks:
            first_token, positions = (
                len(columns["tokens"]),
                range(chunk.start, chunk.start + len(chunk.tokens)),
            )
            columns["token_starts"].append(first_token)
            columns["tokens"] += chunk.tokens
            columns["positions"] += positions
            for window, pages in chunk.places.pages.items():
                columns[f"page_starts {window}"].append(first_page := len(heap))
                heap.frombytes(pages)
                columns[f"places {window}"] += [
                    heap[first_page + at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions
                ]
            if chunk.places.state is not None:
                columns["loads"].append(chunk.places.state)
                columns["saves"] += [chunk.places.saves.get(at + 1, NONE) for at in positions]
            if chunk.sampled_row is not None:
                columns["unknown_tokens"].append(first_token)
                columns["sampled_rows"].append(chunk.sampled_row)
        self._buffer.write(self._layout(tokens, sequences, len(columns["tokens"])), columns, heap)

        if count := len(columns["sampled_rows"]):
            unknown, rows = (self._buffer.column(name, count) for name in ("unknown_tokens", "sampled_rows"))
            # A row that failed holds a negative code. Any token serves for it, since its reply is over.
            self._buffer.column("tokens", tokens)[unknown] = sampled.index_select(0, rows).clamp_(min=0)


class AdapterInputs:
    """Only a step in which some sequence has an adapter loads these."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self._adapters = sizes.adapters
        self._buffer = _Buffer(self._layout(sizes.step_tokens), 0, device)

    def _layout(self, tokens: int) -> Layout:
        blocks = blocks_for(tokens, self._adapters)
        return {"adapters": (blocks, NONE), "rows": (blocks * ADAPTER_BLOCK, NONE)}

    def operands(self, tokens: int) -> AdapterBlocks:
        adapters, rows = self._buffer.columns(self._layout(tokens)).values()
        return AdapterBlocks(adapters, rows.view(-1, ADAPTER_BLOCK))

    def load(self, chunks: list[Chunk], tokens: int) -> None:
        runs = [(chunk.adapter_row, len(chunk.tokens)) for chunk in chunks]
        adapters, rows = in_blocks(runs, tokens, self._adapters)
        self._buffer.write(self._layout(tokens), defaultdict(list, adapters=adapters, rows=rows), array("i"))


class SamplerInputs:
    """`rows` is the size that kernels are launched with. A smaller plan is padded."""

    def __init__(self, sizes: Sizes, vocabulary: int, device: torch.device) -> None:
        self._most_drafts, self._most_commits = max(1, sizes.speculate), 1 + sizes.speculate
        self._buffer = _Buffer(self._layout(sizes.rows), sizes.rows * -(-vocabulary // 32), device)

    def _layout(self, rows: int) -> Layout:
        return {
            "sources": (rows, NONE),
            "slots": (rows, NONE),
            "positions": (rows, 0),
            "drafts": (rows * self._most_drafts, NONE),
            "forced": (rows, NONE),
            "logprobs": (rows, NONE),
            "processed": (rows, 0),
            "ban_starts": (rows, NONE),
            "commit_slots": (rows * self._most_commits, NONE),
            "commit_indexes": (rows * self._most_commits, 0),
            "commit_tokens": (rows * self._most_commits, 0),
        }

    def operands(self, rows: int) -> tuple[Commits, Rows]:
        columns = self._buffer.columns(self._layout(rows))
        columns["drafts"] = columns["drafts"].view(rows, self._most_drafts)
        commits = Commits(*(columns.pop(f"commit_{name}") for name in ("slots", "indexes", "tokens")))
        return commits, Rows(**columns, bans=self._buffer.heap)

    def load(self, plan: SamplerPlan, rows: int) -> None:
        columns: defaultdict[str, list[int]] = defaultdict(list)
        heap = array("i")
        for commit in plan.commits:
            columns["commit_slots"] += [commit.slot] * len(commit.tokens)
            columns["commit_indexes"] += range(commit.start, commit.start + len(commit.tokens))
            columns["commit_tokens"] += commit.tokens
        for row in plan.rows:
            columns["sources"].append(row.source)
            columns["slots"].append(row.slot)
            columns["positions"].append(row.position)
            columns["drafts"] += row.drafts + [NONE] * (self._most_drafts - len(row.drafts))
            columns["forced"].append(NONE if row.forced is None else row.forced)
            columns["logprobs"].append(NONE if row.logprobs is None else row.logprobs)
            columns["processed"].append(row.processed)
            columns["ban_starts"].append(NONE if row.bans is None else len(heap))
            heap.frombytes(row.bans or b"")
        self._buffer.write(self._layout(rows), columns, heap)
