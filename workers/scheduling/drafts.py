"""N-gram drafting: find the sequence's latest tokens earlier in it, and propose what followed there."""

from collections.abc import Sequence
from itertools import cycle, islice

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 12


class Drafter:
    """A longer match earns more drafts, and each miss raises the match that the next guess needs."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that the search runs in C
        self._needed = _SHORTEST_MATCH

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        text = self._text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        matched, end = 0, len(text) - 1
        for length in range(self._needed, _LONGEST_MATCH + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            matched, end = length, start + length
        if not matched:
            return []
        return list(islice(cycle(tokens[end : end + limit]), min(limit, matched)))

    def learn(self, accepted: int) -> None:
        needed = self._needed - accepted if accepted else self._needed + 1
        self._needed = max(_SHORTEST_MATCH, min(_LONGEST_MATCH, needed))
