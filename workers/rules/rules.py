"""The rules of one reply, as a function of its request and its tokens."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

from msgspec import Struct

from sameseed.core.errors import RequestError
from sameseed.core.messages import Finish, Request
from sameseed.core.tokens.masks import Mask, holds
from sameseed.core.tokens.scanner import Scanner
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.workers.rules.shared import SharedRules, check_ids


class Restriction(Struct, frozen=True, gc=False):
    """What one position may hold. A forced token beats every ban, those of the bias list too."""

    bans: Mask | None = None  # shared with other positions: never write to it
    forced: int | None = None

    def allows(self, token: int) -> bool:
        if self.forced is not None:
            return token == self.forced
        return self.bans is None or not holds(self.bans, token)


FREE = Restriction()


class Rules:
    def __init__(self, request: Request, vocabulary: Vocabulary, shared: SharedRules | None = None) -> None:
        check_ids(request.reply, vocabulary, "completion_token_ids")
        self.shared = shared = shared or SharedRules(request, vocabulary)
        self._request, self._vocabulary = request, vocabulary
        self._scanner = Scanner(request, vocabulary, render=False)
        self._cursor = self._scanner.start()
        self._bad_words, self._word_state = shared.bad_words, b""
        self._guide, self._draft_guide = shared.guides(request)
        self._next: Restriction | None = None
        self._plain = not (self._bad_words or self._guide or request.reasoning)
        for token in request.reply:
            if self.finish is None:
                self.push(token)
        if self._bad_words:
            self._bad_words.bans(self._word_state)  # slow after a long reply, so cached before the first step

    @property
    def finish(self) -> Finish | None:
        return self._cursor.finish

    def push(self, token: int) -> None:
        if self._guide:
            self._restriction()  # a replay asks what the unbroken run asked, and so meets the same limits
        phase, self._next = self._cursor.phase, None
        self._scanner.push(self._cursor, token)
        if self._bad_words:
            self._word_state = self._bad_words.after(self._word_state, token)
        if self._guide:
            self._guide.push(token, phase, self._cursor)
        if self._draft_guide:
            try:
                self._draft_guide.push(token, phase, self._cursor)
            except RequestError:
                self._draft_guide = None

    def restrictions(self, drafts: Sequence[int] = ()) -> list[Restriction]:
        """For the next position, and after each draft up to one that is banned or would finish the reply."""
        found = [self._restriction()]
        if drafts and found[0].allows(drafts[0]) and (self._draft_guide or not self._guide):
            # A draft must not fail the request. If it is really sampled, the error comes again.
            with suppress(RequestError):
                self._fork()._follow(drafts, found)
        return found

    def _follow(self, drafts: Sequence[int], found: list[Restriction]) -> None:
        for draft in drafts:
            if not found[-1].allows(draft):
                return
            self.push(draft)
            if self.finish:
                return
            found.append(self._restriction())

    def _fork(self) -> "Rules":
        other = object.__new__(Rules)  # several times faster than copy(self)
        guide = self._draft_guide and self._draft_guide.fork()
        other.__dict__.update(self.__dict__, _cursor=copy(self._cursor), _guide=guide, _draft_guide=None)
        return other

    def _restriction(self) -> Restriction:
        if self._next is None:
            self._next = self._find_restriction()
        return self._next

    def _find_restriction(self) -> Restriction:
        cursor, reasoning = self._cursor, self._request.reasoning
        too_early = self.shared.endings if cursor.tokens < self._request.min_tokens else None
        if self._plain:
            return FREE if too_early is None else Restriction(too_early)
        if reasoning and cursor.forcing is not None:
            return Restriction(forced=reasoning.end[cursor.forcing])
        if self._guide and cursor.separator_left:
            # If the model could choose, the grammar would not know whether whitespace was the answer's.
            return Restriction(forced=self._vocabulary.spell(cursor.separator_left.encode())[0])
        bans = self._guide.bans(cursor, too_early) if self._guide else too_early
        if self._bad_words:
            words = self._bad_words.bans(self._word_state) & self.shared.with_text(self._marker_due())
            bans = words if bans is None else bans | words
        return Restriction(bans)

    def _marker_due(self) -> tuple[int, ...]:
        reasoning, phase = self._request.reasoning, self._cursor.phase
        if reasoning is None or phase not in ("opening", "reasoning"):
            return ()
        return reasoning.start if phase == "opening" else reasoning.end
