"""The outcome of each request of a batch, kept in one byte for each."""

from collections import Counter
from collections.abc import Iterable, Iterator

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.results import Outcome, Result, read_result


class Ledger:
    def __init__(self, count: int) -> None:
        self.count = count
        self.totals = Counter({Outcome.MISSING: count})
        self._outcomes = bytearray(count + 1)  # lines are numbered from 1

    @property
    def done(self) -> int:
        return self.count - self.totals[Outcome.MISSING]

    @property
    def failed(self) -> int:
        return self.done - self.totals[Outcome.SUCCEEDED]

    def is_missing(self, number: int) -> bool:
        return self._outcomes[number] == Outcome.MISSING

    def enter(self, result: Result) -> None:
        self._outcomes[result.number] = result.outcome
        self.totals[Outcome.MISSING] -= 1
        self.totals[result.outcome] += 1

    def recall(self, written: Iterable[bytes]) -> bool:
        """Enter earlier runs' results, except any 5xx. Returns False if the file needs rewriting."""
        all_kept = True
        for data in written:
            result = self._read(data)
            # A crash leaves a cut line or zeros. Any other unreadable line is the user's, so do not drop it.
            if result is None and data.strip() and data.endswith(b"\n") and b"\0" not in data:
                raise SetupError(f"it has a line that is not a result of this batch: {data[:40]!r}")
            if result and result.outcome != Outcome.SERVER_ERROR and self.is_missing(result.number):
                self.enter(result)
                all_kept &= data.endswith(b"\n")
            else:
                all_kept = False
        return all_kept

    def sift(self, written: Iterable[bytes]) -> Iterator[bytes]:
        """Filter the lines of all runs down to one for each entered result."""
        awaited = self._outcomes.copy()
        for data in written:
            if (result := self._read(data)) and awaited[result.number] == result.outcome:
                awaited[result.number] = Outcome.MISSING
                yield data.rstrip() + b"\n"

    def _read(self, data: bytes) -> Result | None:
        result = read_result(data)
        return result if result and 1 <= result.number <= self.count else None
