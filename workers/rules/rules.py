"""The rules of one reply, as a function of its request and its tokens."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING

from msgspec import Struct

from sameseed.core.errors import RequestError
from sameseed.core.messages import Finish, Request
from sameseed.core.tokens.masks import Mask, holds, mask_of
from sameseed.core.tokens.scanner import Phase, Scanner
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.workers.rules.bad_words import BadWords, shared_bad_words

if TYPE_CHECKING:
    from sameseed.workers.rules.guide import Guide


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
    def __init__(self, request: Request, vocabulary: Vocabulary, *, drafting: bool = True) -> None:
        _check_ids(request.reply, vocabulary, "completion_token_ids")
        _check_ids(request.stop_token_ids, vocabulary, "stop_token_ids")
        self._request = request
        self._scanner = Scanner(request, vocabulary, render=False)
        self._cursor = self._scanner.start()
        endings = vocabulary.end_tokens.union(request.stop_token_ids)
        self._endings = mask_of(endings, vocabulary.size) if request.min_tokens else None
        self._bad_words, self._word_state = _bad_words(request, vocabulary), b""
        self._have_text = _tokens_with_text(request, vocabulary) if self._bad_words else {}
        self._guide = _guide(request, vocabulary, shared=False)
        # Drafts are tried on a second matcher, so that they cannot use up the limits of the reply's own.
        self._draft_guide = None
        with suppress(RequestError):
            self._draft_guide = _guide(request, vocabulary, shared=True) if drafting else None
        self._next: Restriction | None = None
        self._plain = not (self._bad_words or self._guide or request.reasoning)
        for token in request.reply:
            if self.finish is None:
                self.push(token)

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
        too_early = self._endings if cursor.tokens < self._request.min_tokens else None
        if self._plain:
            return FREE if too_early is None else Restriction(too_early)
        if reasoning and cursor.forcing is not None:
            return Restriction(forced=reasoning.end[cursor.forcing])
        bans = self._guide.bans(cursor, too_early) if self._guide else too_early
        if self._bad_words:
            words = self._bad_words.bans(self._word_state) & self._have_text[cursor.phase]
            bans = words if bans is None else bans | words
        return Restriction(bans)


def _check_ids(tokens: Sequence[int], vocabulary: Vocabulary, param: str) -> None:
    for token in tokens:
        if not 0 <= token < vocabulary.size:
            message = f"{param}: {token} is outside the vocabulary, whose ids are 0 to {vocabulary.size - 1}"
            raise RequestError(message, param)


def _bad_words(request: Request, vocabulary: Vocabulary) -> BadWords | None:
    if any("\ufffd" in word for word in request.bad_words):
        message = "bad_words cannot hold U+FFFD, which stands in the text for any bytes that are not UTF-8"
        raise RequestError(message, "bad_words")
    words = tuple(word.encode(errors="surrogatepass") for word in request.bad_words if word)
    return shared_bad_words(words, vocabulary, request.skip_special_tokens) if words else None


def _tokens_with_text(request: Request, vocabulary: Vocabulary) -> dict[Phase, Mask]:
    """All but the end tokens and a marker in its place, which a ban on "end" or "think" must leave."""
    ends = frozenset() if request.ignore_eos else vocabulary.end_tokens
    markers: dict[Phase, tuple[int, ...]] = {"answer": ()}
    if request.reasoning:
        markers |= {"opening": request.reasoning.start, "reasoning": request.reasoning.end}
    return {
        phase: ~mask_of(ends.union(marker if len(marker) == 1 else ()), vocabulary.size)
        for phase, marker in markers.items()
    }


def _guide(request: Request, vocabulary: Vocabulary, *, shared: bool) -> "Guide | None":
    if request.grammar is None:
        return None
    from sameseed.workers.rules.guide import Guide  # llguidance is only needed for grammars

    return Guide(request.grammar, request, vocabulary, shared=shared)
