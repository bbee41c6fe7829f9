"""A step's inputs, in one buffer that never moves: one copy takes them to a GPU, and graphs can read them."""

from array import array
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sameseed.kernels.operands import NONE, PAGE_TOKENS, Batch, Commits, Rows
from sameseed.workers.scheduling.pages import pages_for
from sameseed.workers.scheduling.sequence import Work
from sameseed.workers.scheduling.sizes import Sizes


class Shape(NamedTuple):
    """The sizes that kernels are launched with. A plan may be smaller, and is then padded."""

    tokens: int
    sequences: int
    rows: int

    @classmethod
    def of(cls, works: list[Work]) -> "Shape":
        return cls(sum(work.tokens for work in works), len(works), sum(work.rows for work in works))


class Inputs:
    def __init__(self, sizes: Sizes, vocabulary: int, device: torch.device) -> None:
        self._depth, self._speculate = max(1, sizes.speculate), sizes.speculate
        self._starts: dict[str, int] = {}
        end = 0
        for name, (length, _) in self._columns(Shape(sizes.step_tokens, sizes.slots, sizes.rows)).items():
            self._starts[name], end = end, end + length
        # Page lists and ban masks vary most in size. They come last, so that only the used part is copied.
        self._heap = end
        size = end + sizes.slots * pages_for(sizes.context) + sizes.rows * -(-vocabulary // 32)
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)
        self._words = self._host.numpy()

    def _columns(self, shape: Shape) -> dict[str, tuple[int, int]]:
        """Each column's length, and what pads it."""
        commits = shape.sequences * (1 + self._speculate)
        return {
            "tokens": (shape.tokens, 0),
            "positions": (shape.tokens, 0),
            "places": (shape.tokens, NONE),
            "token_starts": (shape.sequences + 1, 0),
            "page_starts": (shape.sequences, 0),
            "sources": (shape.rows, NONE),
            "slots": (shape.rows, NONE),
            "reply_positions": (shape.rows, 0),
            "drafts": (shape.rows * self._depth, NONE),
            "forced": (shape.rows, NONE),
            "logprobs": (shape.rows, NONE),
            "ban_starts": (shape.rows, NONE),
            "commit_slots": (commits, NONE),
            "commit_indexes": (commits, 0),
            "commit_tokens": (commits, 0),
        }

    def operands(self, shape: Shape) -> tuple[Commits, Batch, Rows]:
        columns, heap = self._columns(shape), self._device[self._heap :]

        def views(*names: str) -> list[Tensor]:
            return [self._device.narrow(0, self._starts[name], columns[name][0]) for name in names]

        tokens, positions, places, token_starts, page_starts = views(
            "tokens", "positions", "places", "token_starts", "page_starts"
        )
        sources, slots, reply_positions, drafts = views("sources", "slots", "reply_positions", "drafts")
        forced, logprobs, ban_starts = views("forced", "logprobs", "ban_starts")
        drafts = drafts.view(shape.rows, self._depth)
        return (
            Commits(*views("commit_slots", "commit_indexes", "commit_tokens")),
            Batch(tokens, positions, places, token_starts, page_starts, heap),
            Rows(sources, slots, reply_positions, drafts, forced, logprobs, ban_starts, heap),
        )

    def load(self, works: list[Work], shape: Shape) -> None:
        writer = _Writer(self._depth)
        for work in works:
            writer.add(work)
        starts = writer.columns["token_starts"]
        starts += [len(writer.columns["tokens"])] * (shape.sequences + 1 - len(starts))
        for name, (length, padding) in self._columns(shape).items():
            values, start = writer.columns[name], self._starts[name]
            self._words[start : start + length] = values + [padding] * (length - len(values))
        end = self._heap + len(writer.heap)
        self._words[self._heap : end] = np.frombuffer(writer.heap, np.int32)
        if self._device is not self._host:
            self._device[:end].copy_(self._host[:end], non_blocking=True)


class _Writer:
    """Gathers the columns in plain lists, so that no tensor is touched for each sequence."""

    def __init__(self, depth: int) -> None:
        self.columns: defaultdict[str, list[int]] = defaultdict(list)
        self.heap = array("i")
        self._depth = depth

    def add(self, work: Work) -> None:
        self._add_commits(work)
        self._add_rows(work, len(self.columns["tokens"]) - work.positions.start)
        self._add_tokens(work)

    def _add_commits(self, work: Work) -> None:
        sequence, columns = work.sequence, self.columns
        indexes = range(sequence.committed, len(sequence.tokens))
        columns["commit_slots"] += [sequence.slot] * len(indexes)
        columns["commit_indexes"] += indexes
        columns["commit_tokens"] += sequence.tokens[indexes.start :]
        sequence.committed = indexes.stop

    def _add_tokens(self, work: Work) -> None:
        sequence, columns, pages = work.sequence, self.columns, work.sequence.pages
        positions = range(work.positions.start, work.positions.stop + len(work.drafts))
        columns["token_starts"].append(len(columns["tokens"]))
        columns["page_starts"].append(len(self.heap))
        columns["tokens"] += sequence.tokens[work.positions.start : work.positions.stop]
        columns["tokens"] += work.drafts
        columns["positions"] += positions
        columns["places"] += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]
        self.heap += pages

    def _add_rows(self, work: Work, shift: int) -> None:
        """`shift` turns a position into an index of the batch."""
        request, slot, known = work.sequence.request, work.sequence.slot, len(work.sequence.tokens)
        for at in work.scored:
            self._add_row(at + shift, slot, 0, [], request.prompt[at + 1], request.prompt_logprobs, NONE)
        for depth, restriction in enumerate(work.restrictions):
            ban_start = NONE
            if restriction.bans is not None:
                ban_start = len(self.heap)
                self.heap.frombytes(restriction.bans.tobytes())
            source, position = known + depth - 1 + shift, known + depth - len(request.prompt)
            self._add_row(
                source, slot, position, work.drafts[:depth], restriction.forced, request.logprobs, ban_start
            )

    def _add_row(
        self,
        source: int,
        slot: int,
        position: int,
        drafts: list[int],
        forced: int | None,
        logprobs: int | None,
        ban_start: int,
    ) -> None:
        columns = self.columns
        columns["sources"].append(source)
        columns["slots"].append(slot)
        columns["reply_positions"].append(position)
        columns["drafts"] += drafts + [NONE] * (self._depth - len(drafts))
        columns["forced"].append(NONE if forced is None else forced)
        columns["logprobs"].append(NONE if logprobs is None else logprobs)
        columns["ban_starts"].append(ban_start)
