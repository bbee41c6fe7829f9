"""Scan a reply token by token for stop conditions and reasoning markers.

The engine and the frontend's renderer both use this scanner, so they agree on where a reply ends.
"""

from bisect import bisect_left
from codecs import utf_8_decode
from itertools import product
from typing import Literal

from msgspec import Struct

from sameseed.core.messages import Finish, Reasoning, Request
from sameseed.core.tokens.phrases import Phrases, shared_length
from sameseed.core.tokens.vocabulary import Vocabulary

# A reply is "opening" while it may still turn out to begin with the start marker or the answer's header.
# After the end marker it is in the "separator" or the "header", if the model has one.
Phase = Literal["opening", "reasoning", "separator", "header", "answer"]

MAX_LEADING_WHITESPACE = 16
# A forced end marker waits for the current UTF-8 character to finish, but for at most this many tokens:
# each token could finish one character and begin the next.
MAX_WAIT_FOR_CHARACTER = 8
END, LENGTH = Finish("stop"), Finish("length")


class Cursor(Struct, gc=False):
    """The scanner's state after some tokens. A shallow copy is a snapshot. Offsets count characters."""

    phase: Phase
    tokens: int = 0
    finish: Finish | None = None
    length: int = 0  # complete characters so far
    unfinished: bytes = b""  # the first bytes of an incomplete UTF-8 character
    stop_tail: str = ""  # trailing text that could still become a stop string
    stop_span: tuple[int, int] | None = None  # where a stop string matched
    marker_tail: str = ""  # trailing text that could still become a reasoning marker
    reasoning_from: int | None = None  # where the start marker ends
    closing_span: tuple[int, int] | None = None  # where the end marker is
    separator_left: str = ""  # the part of the separator that is still due
    answer_from: int = 0  # where the end marker, the separator or the header ends
    reasoning_tokens: int = 0
    forcing: int | None = None  # once the budget is spent, the index of the end marker's token to force next
    capped: bool = False  # the budget forced the reasoning to end


class Scanner:
    """Advances a `Cursor`. With `render=False`, text is decoded only for stop strings and markers."""

    def __init__(self, request: Request, vocabulary: Vocabulary, *, render: bool) -> None:
        self._min_tokens, self._max_tokens = request.min_tokens, request.max_tokens
        self._pieces = vocabulary.visible(request.skip_special_tokens)
        self._stops = Phrases(request.stop)
        self._stop_tokens = request.stop_token_ids  # searched in place: a set for each sequence is too large
        self._end_tokens = frozenset() if request.ignore_eos else vocabulary.end_tokens
        self._tracker = _ReasoningTracker(request.reasoning, self._pieces) if request.reasoning else None
        self._decodes = bool(render or self._stops.sorted or self._tracker)

    def start(self) -> Cursor:
        cursor = self._tracker.start() if self._tracker else Cursor("answer")
        if self._max_tokens <= 0:
            cursor.finish = LENGTH
        return cursor

    def push(self, cursor: Cursor, token: int) -> str:
        """Move past one token, and return the characters that it completes. A stop token has none."""
        cursor.tokens += 1
        if ending := self._ending(token):
            cursor.finish = ending
            return ""
        text = self._read(cursor, token) if self._decodes else ""
        if cursor.tokens >= self._max_tokens and cursor.finish is None:
            cursor.finish = LENGTH
        return text

    def _ending(self, token: int) -> Finish | None:
        if token in self._end_tokens:
            return END
        index = bisect_left(self._stop_tokens, token)
        return Finish("stop", token) if self._stop_tokens[index : index + 1] == (token,) else None

    def _read(self, cursor: Cursor, token: int) -> str:
        tracker = self._tracker if cursor.phase != "answer" else None
        symbol = tracker.symbols.get(token, "") if tracker else ""
        data = cursor.unfinished + self._pieces[token]
        text, used = utf_8_decode(data, "replace", bool(symbol))
        cursor.unfinished = data[used:]
        cursor.length += len(text)
        answer = tracker.read(cursor, token, text + symbol) if tracker else text
        if answer and self._stops.sorted:
            self._seek_stop(cursor, answer)
        return text

    def _seek_stop(self, cursor: Cursor, text: str) -> None:
        if cursor.tokens > self._min_tokens and (match := self._stops.find(cursor.stop_tail, text)):
            stop, rest = match
            cursor.stop_span = (cursor.length - rest - len(stop), cursor.length - rest)
            cursor.finish = Finish("stop", stop)
        cursor.stop_tail = self._stops.tail(cursor.stop_tail + text)


class _ReasoningTracker:
    """Finds the reasoning markers in the text, whichever tokens spell them, and enforces the budget."""

    def __init__(self, reasoning: Reasoning, pieces: tuple[bytes, ...]) -> None:
        self._reasoning, self._pieces = reasoning, pieces
        # A marker may be a special token, which `skip_special_tokens` leaves without text. Each such token
        # is matched as a *symbol* instead: a lone surrogate, which decoded text never contains.
        markers = (reasoning.start, reasoning.end, reasoning.header)
        skipped = sorted({token for marker in markers for token in marker if not pieces[token]})
        self.symbols = {token: chr(0xD800 + index) for index, token in enumerate(skipped)}
        self._start, self._end, self._header = map(self._spell, markers)
        self._seek_end = Phrases([self._end])

    def start(self) -> Cursor:
        cursor = Cursor("reasoning", reasoning_from=0) if self._reasoning.opened else Cursor("opening")
        self._check_budget(cursor)
        return cursor

    def read(self, cursor: Cursor, token: int, text: str) -> str:
        """Take one token's text, and return the part of it that lies outside the reasoning."""
        if cursor.phase == "reasoning":
            self._count(cursor, token)
            answer = self._read_reasoning(cursor, text)
        elif cursor.phase == "separator":
            answer = self._read_separator(cursor, text)
        else:
            answer = self._read_opening(cursor, text)
        self._check_budget(cursor)
        return without_symbols(answer)

    def _read_opening(self, cursor: Cursor, text: str) -> str:
        """The first text of the reply, or of its answer."""
        held, seen = cursor.marker_tail, cursor.marker_tail + text
        markers = [marker for marker in (self._start * (cursor.phase == "opening"), self._header) if marker]
        indents = range(min(len(seen) - len(seen.lstrip()), MAX_LEADING_WHITESPACE) + 1)
        for marker, indent in product(markers, indents):
            if seen.startswith(marker, indent):
                return self._open(cursor, marker, seen[indent + len(marker) :])
        if any(marker.startswith(seen[indent:]) for marker, indent in product(markers, indents)):
            cursor.marker_tail = seen
            return "" if is_half_a_marker(seen, self._reasoning) else text
        cursor.phase, cursor.marker_tail = "answer", ""
        if is_half_a_marker(held, self._reasoning):
            cursor.stop_tail = ""
            return seen  # it was kept from the stop strings until now
        return text

    def _open(self, cursor: Cursor, marker: str, rest: str) -> str:
        cursor.marker_tail = cursor.stop_tail = ""
        end = cursor.length - len(without_symbols(rest))
        if marker == self._header:
            cursor.phase, cursor.answer_from = "answer", end
            return rest
        cursor.phase, cursor.reasoning_from = "reasoning", end
        return self._read_reasoning(cursor, rest)

    def _read_reasoning(self, cursor: Cursor, text: str) -> str:
        match = self._seek_end.find(cursor.marker_tail, text)
        if match is None:
            cursor.marker_tail = self._seek_end.tail(cursor.marker_tail + text)
            return ""
        rest = without_symbols(text[len(text) - match[1] :])
        end = cursor.answer_from = cursor.length - len(rest)
        cursor.marker_tail, cursor.forcing = "", None
        cursor.closing_span = (end - len(without_symbols(self._end)), end)
        if self._header:
            cursor.phase = "header"
            return self._read_opening(cursor, rest)
        cursor.separator_left = self._reasoning.separator
        return self._read_separator(cursor, rest)

    def _read_separator(self, cursor: Cursor, text: str) -> str:
        """Drops as much of the separator as the model writes."""
        written = shared_length(cursor.separator_left, text)
        cursor.answer_from += written
        cursor.separator_left = cursor.separator_left[written:] if written == len(text) else ""
        cursor.phase = "separator" if cursor.separator_left else "answer"
        return text[written:]

    def _count(self, cursor: Cursor, token: int) -> None:
        cursor.reasoning_tokens += 1
        if cursor.forcing is not None and token == self._reasoning.end[cursor.forcing]:
            cursor.capped = True
            cursor.forcing = (cursor.forcing + 1) % len(self._reasoning.end)
        else:
            cursor.forcing = None  # a continued reply may have been written under a larger budget

    def _check_budget(self, cursor: Cursor) -> None:
        budget, end = self._reasoning.max_tokens, self._reasoning.end
        if budget is None or cursor.phase != "reasoning" or cursor.forcing is not None:
            return
        if cursor.reasoning_tokens >= budget + (MAX_WAIT_FOR_CHARACTER if cursor.unfinished else 0):
            # If the model has already begun the end marker, force only the rest of it.
            written = (n for n in range(len(end)) if self._spell(end[:n]) == cursor.marker_tail)
            cursor.forcing = next(written, 0)

    def _spell(self, tokens: tuple[int, ...]) -> str:
        parts = (
            self._pieces[token] or self.symbols[token].encode(errors="surrogatepass") for token in tokens
        )
        data = b"".join(parts)
        try:
            return data.decode(errors="surrogatepass")
        except UnicodeDecodeError:
            return data.decode(errors="replace")


def is_half_a_marker(marker_tail: str, reasoning: Reasoning | None) -> bool:
    """A marker of one token is written at once, so text that looks like its start is only text."""
    has_several_tokens = reasoning is not None and max(len(reasoning.start), len(reasoning.end)) > 1
    return has_several_tokens and bool(marker_tail.strip())


def without_symbols(text: str) -> str:
    """Drop the lone surrogates that stand in for a marker's special tokens."""
    return text if text.isascii() else text.encode(errors="ignore").decode()
