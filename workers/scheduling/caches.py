"""What the layers keep of a sequence's earlier tokens: KV pages for each window, and perhaps a state."""

from collections.abc import Collection
from collections.abc import Sequence as Points

from sameseed.kernels.operands import PAGE_TOKENS
from sameseed.workers.scheduling.pages import Pages
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.scheduling.states import States
from sameseed.workers.steps import CachePlaces


class Caches:
    def __init__(self, sizes: Sizes, kinds: Collection[int | None]) -> None:
        """`kinds` has the model's windows, and None if it has a state."""
        self._sizes = sizes
        self.pages = [Pages(sizes, window) for window in sorted(kind for kind in kinds if kind is not None)]
        self.states = States(sizes) if None in kinds else None
        self._all: list[Pages | States] = [*self.pages, self.states] if self.states else [*self.pages]

    @property
    def fullest(self) -> Pool:
        return max((pages.pool for pages in self.pages), key=lambda pool: pool.used / pool.size)

    def has_room(self, newcomer: Sequence) -> bool:
        point = self._resume_point(newcomer)
        return all(pages.has_room(newcomer, point) for pages in self.pages)

    def admit(self, sequence: Sequence) -> None:
        for cache in self._all:
            cache.admit(sequence)

    def reuse_cached(self, sequence: Sequence) -> int:
        """Skip the next pages of its prompt if others have computed them. Returns the tokens saved."""
        before = sequence.computed
        if point := self._resume_point(sequence):
            for cache in self._all:
                cache.resume(sequence, point)
            sequence.computed = point * PAGE_TOKENS
        return sequence.computed - before

    def reach(self, sequence: Sequence) -> int:
        """The most tokens that it could have room for."""
        if self.states and not self.states.can_advance(sequence):
            return sequence.computed
        return self._page_reach(sequence)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Take pages for so many tokens, if there are enough."""
        if self._page_reach(sequence) < tokens:
            return False
        for pages in self.pages:
            pages.grow(sequence, tokens)
        return True

    def plan(self, sequence: Sequence, end: int) -> None:
        """This step will compute its tokens up to `end`, which is within its reach."""
        for pages in self.pages:
            pages.grow(sequence, end)
        self._publish(sequence, end)
        if self.states:
            self.states.plan(sequence, end)

    @property
    def room_for_drafts(self) -> int:
        return self.states.room_for_drafts if self.states else self._sizes.step_tokens

    def plan_drafts(self, sequence: Sequence, drafts: int) -> bool:
        if (has_pages := self.grow(sequence, sequence.computed + drafts)) and self.states:
            self.states.plan_drafts(sequence, drafts)
        return has_pages

    def places(self, sequence: Sequence) -> CachePlaces:
        tables = {pages.window: pages.table(sequence) for pages in self.pages}
        return CachePlaces(tables, *self.states.moves(sequence)) if self.states else CachePlaces(tables)

    def settle(self, running: Collection[Sequence]) -> None:
        """Before a step is planned, let go of what only the last one needed."""
        windowed = [pages for pages in self.pages if pages.window]
        for sequence in running if windowed or self.states else ():
            self._publish(sequence, sequence.computed)
            for pages in windowed:
                pages.slide(sequence, sequence.computed // PAGE_TOKENS)
            if self.states:
                self.states.settle(sequence)

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence, sequence.computed)
        for cache in self._all:
            cache.release(sequence)

    def _page_reach(self, sequence: Sequence) -> int:
        return min([pages.reach(sequence) for pages in self.pages])

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        for pages in self.pages if self._sizes.prefix_cache else ():
            pages.publish(sequence, min(tokens, len(sequence.tokens)))

    def _resume_point(self, sequence: Sequence) -> int:
        """The last page boundary ahead of it from which every cache could go on, or 0."""
        # The cache holds no logits, so a position whose logits are needed is computed again.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        points: Points[int] = range(sequence.computed // PAGE_TOKENS + 1, reusable // PAGE_TOKENS + 1)
        for cache in self._all:
            if not (self._sizes.prefix_cache and points and (points := cache.resumable(sequence, points))):
                return 0
            sequence.fork = max(sequence.fork, points[-1])
        return points[-1]
