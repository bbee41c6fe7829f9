"""llguidance's matchers: one compilation of a grammar, which all the sequences of a request follow."""

from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from sameseed.core.errors import RequestError
from sameseed.core.tokens.grammar_errors import explain
from sameseed.core.tokens.masks import Mask, holds, mask_of
from sameseed.core.tokens.vocabulary import Vocabulary

# Ten times llguidance's default, which plain patterns such as (\w+\s?){1,300} exceed.
LIMITS = LLParserLimits(step_lexer_fuel=2_000_000)


class Grammar:
    """Copies of an `LLMatcher` share its lexer, which keeps every state that any of them has reached.

    Known states cost no fuel, so sharing can spare a sequence llguidance's limit on one mask's work. Two
    requests therefore never share a `Grammar`, nor do replies and their drafts.
    """

    def __init__(self, text: str, vocabulary: Vocabulary, stop_token_ids: tuple[int, ...]) -> None:
        self._text, self.vocabulary = text, vocabulary
        self.ends = vocabulary.end_tokens | vocabulary.special.intersection(stop_token_ids)
        self.end_mask = mask_of(self.ends, vocabulary.size)
        self.compile()

    def compile(self) -> None:
        """Start with an empty lexer. An earlier one is freed, since only `copies` refers to it."""
        start = LLMatcher(grammar_tokenizer(self.vocabulary), self._text, log_level=0, limits=LIMITS)
        _check(start)
        start.compute_bitmask()  # a grammar that cannot even start is refused before the reply begins
        _check(start)
        self.start = start
        # Each with the number of tokens that it has read. A copy holds the grammar's text, so a sequence
        # gets one only when it first runs.
        self.copies: WeakKeyDictionary[Matcher, tuple[LLMatcher, int]] = WeakKeyDictionary()


class Matcher:
    """One sequence's place in a grammar. End tokens are allowed wherever the grammar is satisfied."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._tokens: list[int] = []
        self._allowed: Mask | None = None  # for the next token, if known

    def fork(self) -> "Matcher":
        """A copy to try drafts on. Unlike llguidance's rollback, it works for every grammar."""
        other = Matcher(self._grammar)
        other._tokens = self._tokens.copy()
        self._grammar.copies[other] = self._caught_up().deep_copy(), len(self._tokens)
        return other

    def allowed(self) -> Mask:
        matcher = self._caught_up()
        bits = matcher.compute_bitmask()
        if matcher.is_error() and "too many states" in explain(matcher.get_error()):
            self._grammar.compile()  # the lexer is full, at about 100 MB
            matcher = self._caught_up()
            bits = matcher.compute_bitmask()
        _check(matcher)
        size, end_mask = self._grammar.vocabulary.size, self._grammar.end_mask
        allowed = np.frombuffer(bits, np.uint32).copy()
        if holds(allowed, size):
            allowed[size >> 5] ^= np.uint32(1 << (size & 31))
            allowed[: len(end_mask)] |= end_mask
        self._allowed = allowed[: len(end_mask)]
        return self._allowed

    def take(self, token: int) -> bool:
        """Move past the token, if it fits."""
        allowed, self._allowed = self._allowed, None
        is_end = token in self._grammar.ends
        if allowed is not None and holds(allowed, token) and not is_end:
            # It is read before the next mask. Now another thread may hold the lexer, for a slow mask.
            self._tokens.append(token)
            return True
        matcher = self._caught_up()
        if is_end and matcher.is_accepting():
            return True
        if fits := matcher.validate_tokens([token]) == 1:
            self._tokens.append(token)
        _check(matcher)
        return fits

    def _caught_up(self) -> LLMatcher:
        copies = self._grammar.copies
        matcher, read = copies.get(self) or (self._grammar.start.deep_copy(), 0)
        if unread := self._tokens[read:]:
            matcher.consume_tokens(unread)
        copies[self] = matcher, len(self._tokens)
        return matcher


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
def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """Building it holds the GIL, for up to a second."""
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))
