"""Which KV pages each sequence holds, in the layers that have one window."""

from array import array
from collections.abc import Sequence as Points
from dataclasses import dataclass, field

from sameseed.kernels.operands import NONE, PAGE_TOKENS, pages_for
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.sizes import Sizes


@dataclass(slots=True)
class _Table:
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    first: int = 0  # the pages before it have left the window, and are NONE
    published: int = 0  # pages that the prefix cache knows of


class Pages:
    """A `point` is a page boundary of a sequence, counted in pages."""

    def __init__(self, sizes: Sizes, window: int) -> None:
        self.pool = Pool(sizes.cache_size(window))
        self.window, self._most = window, sizes.most_pages(window)
        self._tables: dict[Sequence, _Table] = {}

    def admit(self, sequence: Sequence) -> None:
        self._tables[sequence] = _Table()

    def table(self, sequence: Sequence) -> bytes:
        return self._tables[sequence].pages.tobytes()

    def has_room(self, newcomer: Sequence, point: int) -> bool:
        """Whether its known tokens fit, beside those of the prompts that are still being computed.

        One more page is kept back for each running sequence, so that the newcomer is not preempted at once.
        """
        promised = sum(
            max(self._needed(other, table.first) - (len(table.pages) - table.first), 0) + 1
            for other, table in self._tables.items()
        )
        first = self._first_visible(point)
        shared = sum(map(self.pool.is_held, self._cached(newcomer, range(first, point))))
        return self._needed(newcomer, first) - shared + promised <= self.pool.free

    def resumable(self, sequence: Sequence, points: Points[int]) -> Points[int]:
        """Those points at which the cache has every page that it would see, and does not hold yet."""
        found, wanted, run_start = [], set(points) if self.window else points, 0
        for index in range(sequence.computed // PAGE_TOKENS, points[-1]):
            if self.pool.find(sequence.page_name(index)) is None:
                if not self.window:
                    break
                run_start = index + 1
            elif run_start <= self._first_visible(index + 1) and index + 1 in wanted:
                found.append(index + 1)
        return found

    def resume(self, sequence: Sequence, point: int) -> None:
        table, start = (
            self._tables[sequence],
            max(sequence.computed // PAGE_TOKENS, self._first_visible(point)),
        )
        cached = self._cached(sequence, range(start, point))
        for page in cached:
            self.pool.share(page)
        self._shorten(table, keep=sequence.computed // PAGE_TOKENS)
        self.slide(sequence, point)
        table.pages.extend([NONE] * (start - len(table.pages)) + cached)
        table.published = point

    def reach(self, sequence: Sequence) -> int:
        """The most tokens that it could have pages for."""
        return (len(self._tables[sequence].pages) + self.pool.free) * PAGE_TOKENS

    def grow(self, sequence: Sequence, tokens: int) -> None:
        pages = self._tables[sequence].pages
        for _ in range(pages_for(tokens) - len(pages)):
            pages.append(self.pool.take())

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Add to the prefix cache the pages that will be full once this step has computed `tokens`.

        Others may share them in that very step, since each layer stores all its keys before it reads any.
        """
        table = self._tables[sequence]
        while table.published < tokens // PAGE_TOKENS:
            self.pool.name(table.pages[table.published], sequence.page_name(table.published))
            table.published += 1

    def slide(self, sequence: Sequence, point: int) -> None:
        """Let go of the pages that no token from `point` on can see."""
        table, first = self._tables[sequence], self._first_visible(point)
        for index in range(table.first, min(first, len(table.pages))):
            self.pool.release(table.pages[index])
            # Or one long prompt would push every other conversation's last window out of the cache.
            if not any(self._first_visible(mark) <= index < mark for mark in sequence.landmarks):
                self.pool.demote(table.pages[index])
            table.pages[index] = NONE
        table.first = first

    def release(self, sequence: Sequence) -> None:
        self._shorten(self._tables.pop(sequence), keep=0)

    def _shorten(self, table: _Table, keep: int) -> None:
        # Last page first, so that it is evicted first: it is useless without those before it.
        while len(table.pages) > max(keep, table.first):
            self.pool.release(table.pages.pop())

    def _first_visible(self, point: int) -> int:
        return max(point * PAGE_TOKENS - self.window + 1, 0) // PAGE_TOKENS if self.window else 0

    def _needed(self, sequence: Sequence, first: int) -> int:
        return min(pages_for(sequence.goal) - first, self._most)

    def _cached(self, sequence: Sequence, indexes: range) -> list[int]:
        return [self.pool.place_of(sequence.page_name(index)) for index in indexes]
