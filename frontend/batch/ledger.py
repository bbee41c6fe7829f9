"""The outcome of each request of a batch, kept in one byte for each."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.results import Outcome, Result, read_result


class Kept(NamedTuple):
    """The bytes of earlier runs that hold results to keep. Dropped lines lie among them if `size < end`."""

    size: int
    end: int  # the offset after the last of them


class Ledger:
    """Its totals cover the first `count` requests. Results that a longer run gave the others are kept too."""

    def __init__(self, in_input: int, count: int) -> None:
        self.count = count
        self.totals = Counter({Outcome.MISSING: count})
        self.fingerprints: Counter[str] = Counter()  # how many results each `system_fingerprint` gave
        self._outcomes = bytearray(in_input + 1)  # lines are numbered from 1

    @property
    def done(self) -> int:
        return self.count - self.totals[Outcome.MISSING]

    @property
    def failed(self) -> int:
        return self.done - self.totals[Outcome.SUCCEEDED]

    @property
    def entered(self) -> int:
        return len(self._outcomes) - self._outcomes.count(Outcome.MISSING)

    def is_missing(self, number: int) -> bool:
        return self._outcomes[number] == Outcome.MISSING

    def enter(self, result: Result) -> None:
        self._outcomes[result.number] = result.outcome
        if result.number > self.count:
            return
        self.totals[Outcome.MISSING] -= 1
        self.totals[result.outcome] += 1
        if result.fingerprint:
            self.fingerprints[result.fingerprint] += 1

    def recall(self, written: Iterable[bytes]) -> Kept:
        """Enter earlier runs' results, except any 5xx."""
        offset = size = end = 0
        for data in written:
            offset += len(data)
            result = self._read(data)
            # A crash leaves a cut line or zeros. Any other unreadable line is the user's, so do not drop it.
            if result is None and data.strip() and data.endswith(b"\n") and b"\0" not in data:
                raise SetupError(f"it has a line that is not a result of this batch: {data[:40]!r}")
            if result and result.outcome != Outcome.SERVER_ERROR and self.is_missing(result.number):
                self.enter(result)
                size, end = size + len(data), offset
        return Kept(size, end)

    def sift(self, written: Iterable[bytes]) -> Iterator[bytes]:
        """Filter the lines of all runs down to one for each entered result."""
        awaited = self._outcomes.copy()
        for data in written:
            if (result := self._read(data)) and awaited[result.number] == result.outcome:
                awaited[result.number] = Outcome.MISSING
                yield data.rstrip() + b"\n"

    def _read(self, data: bytes) -> Result | None:
        result = read_result(data)
        return result if result and 1 <= result.number < len(self._outcomes) else None
