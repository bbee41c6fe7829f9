"""Search streamed text for any of several strings, such as stop strings."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import AnyStr, Generic


class Phrases(Generic[AnyStr]):
    """A search's only state is its *tail*: the longest suffix of the text that could grow into a phrase.

    That is the state of an Aho-Corasick automaton. Bisecting the sorted phrases replaces its trie, which
    would have to be built for every request.
    """

    def __init__(self, phrases: Iterable[AnyStr]) -> None:
        self.sorted: list[AnyStr] = sorted({phrase for phrase in phrases if phrase})

    def tail(self, text: AnyStr) -> AnyStr:
        for start in range(len(text)):
            end = text[start:]
            index = bisect_left(self.sorted, end)
            if index < len(self.sorted) and self.sorted[index] == end:
                index += 1
            if index < len(self.sorted) and self.sorted[index].startswith(end):
                return end
        return text[:0]

    def find(self, tail: AnyStr, new: AnyStr) -> tuple[AnyStr, int] | None:
        """The phrase that ends first in `new` (the longest on a tie), and the length of `new` after it."""
        text = tail + new
        matches = [
            (start + len(phrase), start, phrase)
            for phrase in self.sorted
            if (start := text.find(phrase, max(0, len(tail) - len(phrase) + 1))) >= 0
        ]
        if not matches:
            return None
        end, _, phrase = min(matches)
        return phrase, len(text) - end


def shared_length(first: str, second: str) -> int:
    """How many characters two texts begin with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
