"""Incremental detokenization, into chunks of text that a client can continue from."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from sameseed.core.messages import Finish, Request
from sameseed.core.tokens.scanner import Scanner, is_half_a_marker, without_symbols
from sameseed.core.tokens.vocabulary import Vocabulary


class Delta(Struct):
    """Ids, and the characters that they complete."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = []
    cut_character: str = ""  # the U+FFFD that ends the text or reasoning, if a continuation may replace it


class _Held(NamedTuple):
    token: int | None  # None for a token of `completion_token_ids`, which is not returned again
    start: int  # the offset of `text` in the whole reply
    text: str
    in_reasoning: bool
    ends_in_marker: bool  # a reply that was cut after this token would end in half a marker


class Renderer:
    """Holds back whole tokens while their text may be part of a stop string or of a reasoning marker.

    With `split_reasoning` the markers are dropped, and the text between them goes to `Delta.reasoning`.
    """

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        *,
        include_stop_str_in_output: bool = False,
        split_reasoning: bool = False,
    ) -> None:
        self._pieces = vocabulary.visible(request.skip_special_tokens)
        self._include_stop, self._split = include_stop_str_in_output, split_reasoning
        self._scanner = Scanner(request, vocabulary, render=True)
        self._cursor = self._scanner.start()
        self._reasoning = request.reasoning
        self._held: deque[_Held] = deque()
        self._ready = Delta()  # no longer held, but not returned yet
        self._is_ready_in_marker = False
        self.reasoning_tokens = 0  # among the ids released; the markers do not count
        for token in request.reply:
            if self._cursor.finish is None:
                self._held.append(self._read(token)._replace(token=None))
        self.given = Delta()  # what a response that ended with `completion_token_ids` held
        self._release_all(self.given)
        if self._cursor.finish:
            self._cursor.unfinished = b""  # the earlier response already ended with a U+FFFD for these bytes

    @property
    def reasoning_capped(self) -> bool:
        return self._cursor.capped

    @property
    def in_reasoning(self) -> bool:
        return self._cursor.phase == "reasoning"

    @property
    def finish(self) -> Finish | None:
        return self._cursor.finish

    def push(self, tokens: Iterable[int], last: bool = False) -> Delta:
        """Take the next ids, and return what may be sent now: with `last`, all that is left."""
        cursor = self._cursor
        self._held.extend(map(self._read, tokens))
        delta = self._ready
        if last:
            self._release_all(delta)
            delta.token_ids += [held.token for held in self._held if held.token is not None]
            rest = cursor.unfinished.decode(errors="replace")
            self._write(cursor.length, rest, delta)
            delta.cut_character = "" if self._has_stopped() else rest
            cursor.unfinished = b""
        else:
            settled = self._settled()
            while self._held and self._may_go(self._held[0], settled):
                self._is_ready_in_marker = self._held[0].ends_in_marker
                self._release(self._held.popleft(), delta)
            if self._is_ready_in_marker:
                return Delta()  # a continuation from here would take that text as unsent, and repeat it
        self._ready = Delta()
        return delta

    def _has_stopped(self) -> bool:
        return self.finish is not None and self.finish.reason == "stop"

    def _ends_in_marker(self) -> bool:
        return self._split and is_half_a_marker(self._cursor.marker_tail, self._reasoning)

    def _release_all(self, delta: Delta) -> None:
        """Half a marker stays held if the reply can be continued, since it is probably not text."""
        cursor = self._cursor
        is_cut = not self._has_stopped() and self._ends_in_marker()
        end = cursor.length - len(without_symbols(cursor.marker_tail))
        while self._held and not (is_cut and self._held[0].start >= end):
            held = self._held.popleft()
            if is_cut and held.start + len(held.text) > end:
                self._held.appendleft(
                    held._replace(token=None, start=end, text=held.text[end - held.start :])
                )
                held = held._replace(text=held.text[: end - held.start])
            self._release(held, delta)

    def _read(self, token: int) -> _Held:
        cursor = self._cursor
        start, in_reasoning = cursor.length, cursor.phase == "reasoning"
        text = self._scanner.push(cursor, token)
        finish = cursor.finish
        is_stop_token = finish is not None and finish.reason == "stop" and cursor.stop_span is None
        if self._include_stop and finish and finish.matched == token:
            cursor.unfinished += self._pieces[token]  # decoded with the rest, at the end
        return _Held(token, start, text, in_reasoning and not is_stop_token, self._ends_in_marker())

    def _settled(self) -> int:
        """How many characters can no longer become part of a stop string or a marker."""
        cursor = self._cursor
        stop = 0 if self._include_stop else len(cursor.stop_tail)
        if cursor.stop_span:
            stop = cursor.length - cursor.stop_span[0]
        return cursor.length - max(stop, len(without_symbols(cursor.marker_tail)))

    def _may_go(self, held: _Held, settled: int) -> bool:
        if self._cursor.finish and len(self._held) == 1:
            return False  # the last token waits for the final chunk
        if self._cursor.phase == "reasoning" and held.start == settled and not held.text:
            # A token without text may begin the end marker, and then must not count as reasoning.
            return not (held.in_reasoning and (self._cursor.marker_tail or self._cursor.unfinished))
        return held.start + len(held.text) <= settled

    def _release(self, held: _Held, delta: Delta) -> None:
        if held.token is not None:
            self.reasoning_tokens += held.in_reasoning and not self._is_in_end_marker(held.token, held.start)
            delta.token_ids.append(held.token)
        self._write(held.start, held.text, delta)

    def _is_in_end_marker(self, token: int, start: int) -> bool:
        closing = self._cursor.closing_span
        if self._reasoning is None or closing is None or start < closing[0]:
            return False
        return bool(self._pieces[token]) or token in self._reasoning.end

    def _write(self, start: int, text: str, delta: Delta) -> None:
        cursor = self._cursor

        def between(low: int, high: int | None = None) -> str:
            return text[max(0, low - start) : None if high is None else max(0, high - start)]

        stop = cursor.stop_span[self._include_stop] if cursor.stop_span else None
        if not self._split:
            delta.text += between(0, stop)
            return
        if cursor.reasoning_from is not None:
            delta.reasoning += between(cursor.reasoning_from, cursor.closing_span and cursor.closing_span[0])
        if cursor.phase != "reasoning":
            delta.text += between(cursor.answer_from, stop)
