"""Splits streamed text into prose and tool calls."""

from contextlib import suppress
from typing import NamedTuple

import regex

from sameseed.core.tokens.phrases import Phrases
from sameseed.frontend.chat.formats import Call, ToolFormat
from sameseed.frontend.chat.formats.base import Schemas
from sameseed.frontend.chat.formats.source import Malformed, Source, Unfinished, compiled

_MAX_EAGER_READINGS = 64  # of one call, whose arguments may be full of the text that ends a call


class Stretch(NamedTuple):
    text: str
    calls: list[Call] | None = None  # None for prose, and empty for the whitespace after a call


class CallFinder:
    """Holds text back while it may be part of a call. Text that only looked like one is prose."""

    def __init__(self, tool_format: ToolFormat, schemas: Schemas) -> None:
        self._format, self._schemas = tool_format, schemas
        self._marker = Phrases([tool_format.marker])
        self._gap = compiled(rf"[\s{regex.escape(tool_format.between)}]*")
        self._text, self._position = "", 0  # what follows the position is held
        self._after_call = self._after_prose = False
        self._tried = 0  # how much was held when it last proved unfinished
        self._readings = 0  # how often it has

    @property
    def holding(self) -> bool:
        return self._position < len(self._text)

    def push(self, text: str, ended: bool = False) -> list[Stretch]:
        """With `ended`, nothing stays held."""
        self._text, self._position = self._text[self._position :] + text, 0
        if not (ended or self._is_worth_reading(len(text))):
            return []
        stretches = []
        while self.holding and (stretch := self._next(ended)):
            self._position += len(stretch.text)
            self._tried = self._readings = 0
            stretches.append(stretch)
        return stretches

    def cut(self) -> list[Stretch]:
        """The text stops here, but may be continued. Half a call stays held, and whitespace does not."""
        self._tried = 0
        stretches = self.push("")
        if (held := self._text[self._position :]).isspace():
            self._position = len(self._text)
            stretches.append(Stretch(held))
        return stretches

    def nearly_whole(self) -> list[Call]:
        """The held call, if it lacks only its end marker."""
        if self._format.closing:
            return []  # another call may follow, and hold this one back again
        with suppress(Unfinished, Malformed):
            return self._format.read(Source(self._text, self._position, ended=True), self._schemas)
        return []

    def _is_worth_reading(self, new: int) -> bool:
        """To keep time linear, a long call is read again only when it may have ended or has doubled."""
        held, ending = len(self._text) - self._position, self._format.last_tag
        may_have_ended = bool(ending) and ending in self._text[-new - len(ending) :]
        return held >= 2 * self._tried or (may_have_ended and self._readings < _MAX_EAGER_READINGS)

    def _next(self, ended: bool) -> Stretch | None:
        text, start = self._text, self._position
        if self._after_call and (gap := self._gap.match(text, start)[0]):
            return Stretch(gap, [])
        self._after_call = False
        if self._after_prose and not self._format.marker:
            return Stretch(text[start:])
        marker = self._format.marker
        if (found := text.find(marker, start)) < 0:
            if ended:
                return Stretch(text[start:])
            found = len(text) - len(self._marker.tail(text[max(start, len(text) - len(marker)) :]))
        if prose := text[start:found].rstrip():  # the whitespace before a marker belongs to the call
            return Stretch(prose)
        source = Source(text, start, ended=ended)
        try:
            calls = self._format.read(source, self._schemas)
        except Unfinished:
            self._tried, self._readings = len(text) - start, self._readings + 1
            return Stretch(text[start:]) if ended else None
        except Malformed:
            self._after_prose = True
            return Stretch(
                text[start : max(found + len(marker), source.position)]
            )  # no text is searched twice
        self._after_call = True
        return Stretch(text[start : source.position], calls)
