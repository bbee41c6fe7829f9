"""Computes which tokens each sequence may sample next, without letting a slow grammar stall the step."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from sameseed.workers.rules import Restriction
from sameseed.workers.scheduling.sequence import Sequence

SLOW_SECONDS = 0.01  # a usual grammar takes a fiftieth of this
_LONGEST_WAIT = 0.05  # short, so that the engine's thread still sees arrivals and cancellations


class Restrictions:
    """After a slow mask, the next one is computed on another thread, while its sequence skips steps."""

    def __init__(self) -> None:
        self._aside = ThreadPoolExecutor(1, "grammars")
        self._pending: dict[Sequence, Future[list[Restriction]]] = {}

    def next(self, sequence: Sequence) -> list[Restriction]:
        """Empty if it is not ready. Raises `RequestError` as the rules do."""
        if sequence not in self._pending:
            if not (sequence.slow or self._shares_a_busy_grammar(sequence)):
                return compute_restrictions(sequence)
            self._pending[sequence] = self._aside.submit(compute_restrictions, sequence)
        return self._pending.pop(sequence).result() if self._pending[sequence].done() else []

    def forget(self, sequence: Sequence) -> None:
        if pending := self._pending.pop(sequence, None):
            pending.cancel()

    def wait(self) -> None:
        """Wait a little for a mask. Call it when no sequence can run."""
        if self._pending:
            wait(self._pending.values(), _LONGEST_WAIT, FIRST_COMPLETED)

    def _shares_a_busy_grammar(self, sequence: Sequence) -> bool:
        """A request's sequences share one lexer, which a slow mask locks."""
        return any(other.slow and other.rules.shared is sequence.rules.shared for other in self._pending)


def compute_restrictions(sequence: Sequence) -> list[Restriction]:
    """Also notes whether the sequence's grammar or bad words were slow."""
    if sequence.request.grammar is None and not sequence.request.bad_words:
        return sequence.rules.restrictions()
    start = time.thread_time()
    restrictions = sequence.rules.restrictions()
    sequence.slow = time.thread_time() - start > SLOW_SECONDS
    return restrictions
