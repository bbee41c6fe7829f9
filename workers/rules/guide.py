"""Hold a reply's answer, but not its reasoning, to a grammar."""

from copy import copy
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from sameseed.core.errors import RequestError
from sameseed.core.messages import Reasoning, Request
from sameseed.core.tokens.grammar_errors import explain
from sameseed.core.tokens.masks import Mask, holds, mask_of
from sameseed.core.tokens.scanner import Cursor, Phase
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.workers.rules.bad_words import BadWords, shared_bad_words

# Ten times llguidance's default, which plain patterns such as (\w+\s?){1,300} exceed.
LIMITS = LLParserLimits(step_lexer_fuel=2_000_000)


class Guide:
    """End tokens are allowed wherever the grammar is satisfied. Under `ignore_eos` they change nothing.

    Copies of a matcher share a lexer, whose limits count what any of them has done, and whose failure is
    theirs too. So only a guide whose failure harms nobody may be `shared`.
    """

    def __init__(self, grammar: str, request: Request, vocabulary: Vocabulary, *, shared: bool) -> None:
        self._size = vocabulary.size
        self._ends = vocabulary.end_tokens | vocabulary.special.intersection(request.stop_token_ids)
        self._end_mask = mask_of(self._ends, vocabulary.size)
        self._fresh = (_compile_once if shared else _compile)(grammar, vocabulary)
        # None once the reply has begun the start marker with tokens that the grammar does not take.
        self._matcher: LLMatcher | None = self._fresh.deep_copy()
        reasoning = request.reasoning
        self._marker_left = reasoning.start if reasoning and not reasoning.opened else ()
        self._overhangs = reasoning and _overhangs(reasoning, vocabulary, request.skip_special_tokens)
        self._overhang_state = b""

    def fork(self) -> "Guide":
        """A copy to try drafts on. Unlike llguidance's rollback, it works for every grammar."""
        other = copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def push(self, token: int, phase: Phase, cursor: Cursor) -> None:
        """Take the token that moved `cursor`, which was in `phase` before it."""
        if phase == "reasoning" or (phase == "opening" and cursor.reasoning_from is not None):
            fits = self._push_reasoning(token, phase, cursor)
        else:
            fits = self._push_answer(token)
        if not fits:
            message = f"completion_token_ids[{cursor.tokens - 1}], token {token}, breaks the grammar"
            raise RequestError(message, "completion_token_ids")

    def bans(self, cursor: Cursor, too_early: Mask | None) -> Mask:
        """`too_early` is what `min_tokens` bans. It gives way if the grammar allows nothing else."""
        if self._overhangs and cursor.phase == "reasoning":
            allowed = ~(self._end_mask | self._overhangs.bans(self._overhang_state))
        else:
            allowed = self._allowed_by_grammar()
            if self._marker_left:
                allowed = allowed | mask_of(self._marker_left[:1], self._size)
        if too_early is not None and (allowed & ~too_early).any():
            allowed = allowed & ~too_early
        return ~allowed

    def _push_reasoning(self, token: int, phase: Phase, cursor: Cursor) -> bool:
        if phase == "opening":
            self._matcher, self._marker_left = self._fresh.deep_copy(), ()
        if self._overhangs:
            self._overhang_state = self._overhangs.after(self._overhang_state, token)
        return cursor.closing_span is None or (
            cursor.closing_span[1] == cursor.length and not cursor.unfinished
        )

    def _push_answer(self, token: int) -> bool:
        matcher, in_marker = self._matcher, self._marker_left[:1] == (token,)
        self._marker_left = self._marker_left[1:] if in_marker else ()
        if matcher is None:
            return in_marker
        if (token in self._ends and matcher.is_accepting()) or matcher.try_consume_tokens([token]):
            return True
        _check(matcher)
        self._matcher = None
        return in_marker

    def _allowed_by_grammar(self) -> Mask:
        if self._matcher is None:
            return np.zeros_like(self._end_mask)
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        _check(self._matcher)
        if holds(allowed, self._size):
            allowed[self._size >> 5] ^= np.uint32(1 << (self._size & 31))
            allowed[: len(self._end_mask)] |= self._end_mask
        return allowed[: len(self._end_mask)]


def _overhangs(reasoning: Reasoning, vocabulary: Vocabulary, skip_special_tokens: bool) -> BadWords:
    """Bans the tokens that go on past the end marker, since the grammar takes whole tokens only."""
    marker = b"".join(vocabulary.pieces[token] for token in reasoning.end)
    words = tuple(marker + bytes([byte]) for byte in range(256))
    return shared_bad_words(
        words, vocabulary, skip_special_tokens and vocabulary.special.isdisjoint(reasoning.end)
    )


def _compile(grammar: str, vocabulary: Vocabulary) -> LLMatcher:
    matcher = LLMatcher(_tokenizer(vocabulary), grammar, log_level=0, limits=LIMITS)
    _check(matcher)
    matcher.compute_bitmask()  # a grammar that cannot even start is refused before the reply begins
    _check(matcher)
    return matcher


_compile_once = lru_cache(maxsize=16)(_compile)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise RequestError(
            f"the grammar cannot be followed: {explain(matcher.get_error())}", "response_format"
        )


class _Tokens:
    """A vocabulary as llguidance wants it. Its end token is an extra one, which stands for all of ours."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = [*vocabulary.pieces, b"<end of grammar>"]
        self.eos_token_id = vocabulary.size
        self.special_token_ids = [*sorted(vocabulary.special), vocabulary.size]

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.spell(data)


@lru_cache(maxsize=4)
def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))
