"""A reading position in text that may not be complete yet.

Text that is `Malformed` stays so whatever follows it. So a reply reads the same however it is split.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import regex

T = TypeVar("T")

_VISIBLE = re.compile(r"\S")
_JSON_PIECE = r'"(?:[^"\\\n]++|\\.)*+"|[][{}]|[\s\w,:.+-]++'


class Unfinished(Exception):
    """The text ends where more of a call must follow."""


class Malformed(Exception):
    """The text is no call."""


class Source:
    """Every method but `until` skips leading whitespace."""

    def __init__(self, text: str, position: int = 0, *, ended: bool = False) -> None:
        self.text, self.position, self._ended = text, position, ended

    def take(self, pattern: str) -> str:
        if (taken := self.take_if(pattern)) is None:
            raise Malformed
        return taken

    def take_if(self, pattern: str) -> str | None:
        match = compiled(rf"\s*+({pattern})").match(self.text, self.position, partial=True)
        if match is None:
            return None
        if match.partial:
            raise Unfinished
        self.position = match.end()
        return str(match[1])

    def accept(self, markup: str) -> bool:
        """Not done with a pattern: to match one, `regex` first searches all the text for its literals."""
        text, position = self.text, self.position
        for word in _words(markup):
            position = _after_whitespace(text, position)
            if not text.startswith(word, position):
                if word.startswith(text[position : position + len(word)]):
                    raise Unfinished
                return False
            position += len(word)
        self.position = position
        return True

    def expect(self, markup: str) -> None:
        if not self.accept(markup):
            raise Malformed

    def close(self, markup: str) -> None:
        """`expect` for what follows a call's arguments, which a reply that has ended may lack."""
        try:
            self.expect(markup)
        except Unfinished:
            if not self._ended:
                raise
            self.position = len(self.text)

    def word(self, pattern: str) -> str:
        """`take` for something that could go on, such as a number."""
        taken = self.take(pattern)
        if self.position == len(self.text) and not self._ended:
            raise Unfinished
        return taken

    def name(self, names: Collection[str]) -> str:
        self.position = _after_whitespace(self.text, self.position)
        rest = self.text[self.position : self.position + max(map(len, names)) + 1]
        if any(name.startswith(rest) for name in names):
            raise Unfinished
        if not (name := max(filter(rest.startswith, names), key=len, default="")):
            raise Malformed
        self.position += len(name)
        return name

    def until(self, pattern: str) -> str:
        """The text up to the next match, after which reading goes on."""
        if (match := compiled(pattern).search(self.text, self.position)) is None:
            raise Unfinished
        taken, self.position = self.text[self.position : match.start()], match.end()
        return taken

    def json(self) -> str:
        """The text of an object or array. Only its brackets and quotes are checked."""
        self.take("[[{]")
        start, depth = self.position - 1, 1
        while depth:
            piece = self.take(_JSON_PIECE)
            depth += (piece in ("{", "[")) - (piece in ("}", "]"))
        return self.text[start : self.position]

    def first_of(self, readings: Sequence[Callable[[], T]]) -> T:
        """The result of the first reading that fits. If none does, the position is the furthest reached."""
        start, furthest, unfinished = self.position, self.position, False
        for reading in readings:
            self.position = start
            try:
                return reading()
            except (Unfinished, Malformed) as error:
                furthest = max(furthest, self.position)
                unfinished |= isinstance(error, Unfinished)
        self.position = furthest
        raise Unfinished if unfinished else Malformed


@lru_cache(maxsize=1024)
def loosely(markup: str) -> str:
    """A pattern for fixed text, with any whitespace or none between its tags, words and signs."""
    return r"\s*+".join(map(regex.escape, _words(markup)))


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> Any:
    return regex.compile(pattern, regex.DOTALL)


@lru_cache(maxsize=1024)
def _words(markup: str) -> list[str]:
    return re.findall(r"<[^<>\s]*>|\w+|\S", markup)


def _after_whitespace(text: str, position: int) -> int:
    found = _VISIBLE.search(text, position)
    return found.start() if found else len(text)
