"""Which cell holds each sequence's recurrent state, and the snapshots that serve the prefix cache.

A snapshot is a cell with a name. It never changes, so a sequence that loads one saves to another cell.
Each draft saves to a cell of its own too, and the last accepted one becomes the sequence's.
"""

from collections.abc import Sequence as Points
from dataclasses import dataclass, field

from sameseed.kernels.operands import NONE, PAGE_TOKENS
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.sizes import Sizes


@dataclass(slots=True)
class _Held:
    cell: int = NONE  # what its next step loads, or its planned one
    saves: dict[int, int] = field(default_factory=dict)  # of that step: the cell after so many tokens
    passing: bytes | None = None  # its latest snapshot that is not at a landmark


class States:
    """There are more cells than slots, so once all are settled, some sequence can always advance."""

    def __init__(self, sizes: Sizes) -> None:
        self.pool = Pool(sizes.cache_size(None))
        self._snapshots, self._spare = sizes.prefix_cache, sizes.spare_states
        self._held: dict[Sequence, _Held] = {}

    def admit(self, sequence: Sequence) -> None:
        self._held[sequence] = _Held()

    def moves(self, sequence: Sequence) -> tuple[int, dict[int, int]]:
        held = self._held[sequence]
        return held.cell, dict(held.saves)

    def resumable(self, sequence: Sequence, points: Points[int]) -> Points[int]:
        return [point for point in points if self.pool.find(sequence.page_name(point - 1)) is not None]

    def resume(self, sequence: Sequence, point: int) -> None:
        held, snapshot = self._held[sequence], self.pool.place_of(sequence.page_name(point - 1))
        self.pool.share(snapshot)
        if held.cell != NONE:
            self.pool.release(held.cell)
        held.cell = snapshot

    def can_advance(self, sequence: Sequence) -> bool:
        return self.pool.free > 0 or self._may_overwrite(self._held[sequence].cell)

    def plan(self, sequence: Sequence, end: int) -> None:
        """Save the state after `end` tokens; and if there is room, at landmarks and the last boundary too."""
        held = self._held[sequence]
        held.saves[end] = held.cell if self._may_overwrite(held.cell) else self.pool.take()
        for point in {*sequence.landmarks, end // PAGE_TOKENS} if self._snapshots else ():
            if sequence.computed < point * PAGE_TOKENS < end and self.pool.free:
                held.saves[point * PAGE_TOKENS] = self.pool.take()

    @property
    def room_for_drafts(self) -> int:
        """They evict snapshots, and so get no more than half of the spare cells."""
        return min(self.pool.free, (self._spare + 1) // 2)

    def plan_drafts(self, sequence: Sequence, drafts: int) -> None:
        for draft in range(drafts):
            self._held[sequence].saves[sequence.computed + draft + 1] = self.pool.take()

    def settle(self, sequence: Sequence) -> None:
        """Call it between steps. No other sequence can load a snapshot in the step that saves it."""
        held = self._held[sequence]
        if not held.saves:
            return
        outdated = []
        for tokens, cell in sorted(held.saves.items()) if self._snapshots else ():
            point, rest = divmod(tokens, PAGE_TOKENS)
            if not rest and tokens <= min(sequence.computed, len(sequence.tokens)):
                self.pool.name(cell, name := sequence.page_name(point - 1))
                if point not in sequence.landmarks:
                    outdated.append(held.passing)
                    held.passing = name
        current = held.saves[sequence.computed]
        for cell in {held.cell, *held.saves.values()} - {current, NONE}:
            self.pool.release(cell)
        held.cell, held.saves = current, {}
        for stale in map(self.pool.find, filter(None, outdated)):
            if stale is not None:
                self.pool.demote(stale)

    def release(self, sequence: Sequence) -> None:
        self.settle(sequence)
        if (cell := self._held.pop(sequence).cell) != NONE:
            self.pool.release(cell)

    def _may_overwrite(self, cell: int) -> bool:
        return cell != NONE and not self.pool.is_named(cell)
