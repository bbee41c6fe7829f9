"""Which KV pages each sequence holds, and the prefix cache."""

from collections.abc import Collection

from sameseed.kernels.operands import PAGE_TOKENS, pages_for
from sameseed.workers.scheduling.pool import Pool
from sameseed.workers.scheduling.sequence import Sequence


class Pages:
    def __init__(self, count: int, prefix_cache: bool) -> None:
        self.pool = Pool(count)
        self._prefix_cache = prefix_cache

    def has_room(self, newcomer: Sequence, running: Collection[Sequence]) -> bool:
        """Whether its known tokens fit, beside those of the prompts that are still being computed.

        One more page is kept back for each running sequence, so that the newcomer is not preempted at once.
        """
        promised = sum(max(pages_for(other.goal) - len(other.pages), 0) + 1 for other in running)
        shared = sum(map(self.pool.is_held, self._cached(newcomer)))
        return pages_for(newcomer.goal) - shared + promised <= self.pool.free

    def reuse_cached(self, sequence: Sequence) -> int:
        """Skip the next pages of its prompt if others have computed them. Returns the tokens saved."""
        cached, before = self._cached(sequence), sequence.computed
        if cached:
            self.release(sequence, keep=before // PAGE_TOKENS)
            for page in cached:
                self.pool.share(page)
            sequence.pages.extend(cached)
            sequence.published, sequence.computed = len(sequence.pages), len(sequence.pages) * PAGE_TOKENS
        return sequence.computed - before

    def reach(self, sequence: Sequence) -> int:
        """The most tokens that it could have pages for."""
        return (len(sequence.pages) + self.pool.free) * PAGE_TOKENS

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = pages_for(tokens) - len(sequence.pages)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.take())
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Add to the prefix cache the pages that will be full once this step has computed `tokens`.

        Others may share them in that very step, since each layer stores all its keys before it reads any.
        """
        while self._prefix_cache and sequence.published < tokens // PAGE_TOKENS:
            self.pool.name(sequence.pages[sequence.published], sequence.page_name(sequence.published))
            sequence.published += 1

    def release(self, sequence: Sequence, keep: int = 0) -> None:
        # Last page first, so that it is evicted first: it is useless without those before it.
        while len(sequence.pages) > keep:
            self.pool.release(sequence.pages.pop())

    def _cached(self, sequence: Sequence) -> list[int]:
        # The cache holds no logits, so a position whose logits are needed is computed again.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        cached: list[int] = []
        for index in range(
            sequence.computed // PAGE_TOKENS, reusable // PAGE_TOKENS if self._prefix_cache else 0
        ):
            page = self.pool.find(sequence.page_name(index))
            if page is None:
                break
            cached.append(page)
        return cached
