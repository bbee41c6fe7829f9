"""Appends sampled tokens to the slots' history, and counts them for the penalties."""

import triton.language as tl

from sameseed.kernels.gpu.constants import NONE
from sameseed.kernels.gpu.launch import kernel, tiles_in
from sameseed.kernels.operands import Commits, SlotTables

TILE = tl.constexpr(128)


def commit(commits: Commits, tables: SlotTables) -> None:
    entries = len(commits.slots)
    commit_tile[(tiles_in(entries, TILE.value),)](
        commits.slots, commits.indexes, commits.tokens, entries,
        tables.history, tables.history.stride(0), tables.counts, tables.counts.stride(0),
    )  # fmt: skip


@kernel()
def commit_tile(
    slots: tl.tensor,
    indexes: tl.tensor,
    tokens: tl.tensor,
    entries: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    counts: tl.tensor,
    counts_stride: tl.tensor,
) -> None:
    entry = tl.program_id(0) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + entry, entry < entries, NONE).to(tl.int64)
    real = slot != NONE
    token = tl.load(tokens + entry, real, 0)
    tl.store(history + slot * history_stride + tl.load(indexes + entry, real, 0), token, real)
    tl.atomic_add(counts + slot * counts_stride + token, 1, real, sem="relaxed")  # entries may repeat a token
