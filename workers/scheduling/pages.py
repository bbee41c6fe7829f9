"""Which KV pages each sequence holds, and the prefix cache."""

from sameseed.kernels.operands import PAGE_TOKENS, pages_for
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence


class Pages:
    def __init__(self, count: int, prefix_cache: bool) -> None:
        self.pool = Pool(count)
        self._prefix_cache = prefix_cache

    def admit(self, sequence: Sequence, reserve: int) -> bool:
        """Find room for all known tokens, cached pages first, if that leaves `reserve` pages free."""
        cached = self._cached_prefix(sequence)
        shared = sum(map(self.pool.is_held, cached))
        if pages_for(sequence.goal) - shared + reserve > self.pool.free:
            return False
        for page in cached:
            self.pool.share(page)
        sequence.pages.extend(cached)
        sequence.published, sequence.computed = len(cached), len(cached) * PAGE_TOKENS
        return self.grow(sequence, sequence.goal)

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = pages_for(tokens) - len(sequence.pages)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.take())
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offer the pages that are full once the coming step has computed `tokens`.

        Others may share them in that very step, since each layer stores all its keys before it reads any.
        """
        while self._prefix_cache and sequence.published < tokens // PAGE_TOKENS:
            self.pool.name(sequence.pages[sequence.published], sequence.page_name(sequence.published))
            sequence.published += 1

    def release(self, sequence: Sequence) -> None:
        # Last page first, so that it is evicted first: it is useless without those before it.
        while sequence.pages:
            self.pool.release(sequence.pages.pop())

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # The cache holds no logits, so a position whose logits are needed is computed again.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        cached: list[int] = []
        for index in range(reusable // PAGE_TOKENS if self._prefix_cache else 0):
            page = self.pool.find(sequence.page_name(index))
            if page is None:
                break
            cached.append(page)
        return cached
