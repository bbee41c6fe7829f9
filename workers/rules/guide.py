"""Hold a reply's answer, but not its reasoning, to a grammar."""

from copy import copy

import numpy as np

from sameseed.core.errors import RequestError
from sameseed.core.messages import Reasoning, Request
from sameseed.core.tokens.masks import Mask, mask_of
from sameseed.core.tokens.scanner import Cursor, Phase
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.workers.rules.bad_words import BadWords, shared_bad_words
from sameseed.workers.rules.matching import Grammar, Matcher


class Guide:
    """Keeps one reply within its grammar. Under `ignore_eos`, end tokens do not advance the grammar."""

    def __init__(self, grammar: Grammar, request: Request) -> None:
        self._grammar, vocabulary = grammar, grammar.vocabulary
        # None once the reply has begun the start marker with tokens that the grammar does not take.
        self._matcher: Matcher | None = Matcher(grammar)
        reasoning = request.reasoning
        self._marker_left = reasoning.start if reasoning and not reasoning.opened else ()
        self._overhangs = reasoning and _overhangs(reasoning, vocabulary, request.skip_special_tokens)
        self._overhang_state = b""

    def fork(self) -> "Guide":
        other = copy(self)
        other._matcher = self._matcher and self._matcher.fork()
        return other

    def push(self, token: int, phase: Phase, cursor: Cursor) -> None:
        """Take the token that moved `cursor`, which was in `phase` before it."""
        if phase == "reasoning" or (phase == "opening" and cursor.reasoning_from is not None):
            fits = self._push_reasoning(token, phase, cursor)
        elif phase == "separator" and cursor.answer_from == cursor.length:
            fits = True
        else:
            fits = self._push_answer(token)
        if not fits:
            message = f"completion_token_ids[{cursor.tokens - 1}], token {token}, breaks the grammar"
            raise RequestError(message, "completion_token_ids")

    def bans(self, cursor: Cursor, too_early: Mask | None) -> Mask:
        """`too_early` is what `min_tokens` bans. It gives way if the grammar allows nothing else."""
        end_mask = self._grammar.end_mask
        if self._overhangs and cursor.phase == "reasoning":
            allowed = ~(end_mask | self._overhangs.bans(self._overhang_state))
        else:
            allowed = self._matcher.allowed() if self._matcher else np.zeros_like(end_mask)
            if self._marker_left:
                allowed = allowed | mask_of(self._marker_left[:1], self._grammar.vocabulary.size)
        if too_early is not None and (allowed & ~too_early).any():
            allowed = allowed & ~too_early
        return ~allowed

    def _push_reasoning(self, token: int, phase: Phase, cursor: Cursor) -> bool:
        if phase == "opening":
            self._matcher, self._marker_left = Matcher(self._grammar), ()
        if self._overhangs:
            self._overhang_state = self._overhangs.after(self._overhang_state, token)
        return cursor.closing_span is None or (
            cursor.closing_span[1] == cursor.length and not cursor.unfinished
        )

    def _push_answer(self, token: int) -> bool:
        in_marker = self._marker_left[:1] == (token,)
        self._marker_left = self._marker_left[1:] if in_marker else ()
        if self._matcher and self._matcher.take(token):
            return True
        self._matcher = None
        return in_marker


def _overhangs(reasoning: Reasoning, vocabulary: Vocabulary, skip_special_tokens: bool) -> BadWords:
    """Bans the tokens that go on past the end marker, since the grammar takes whole tokens only."""
    marker = b"".join(vocabulary.pieces[token] for token in reasoning.end)
    words = tuple(marker + bytes([byte]) for byte in range(256))
    return shared_bad_words(
        words, vocabulary, skip_special_tokens and vocabulary.special.isdisjoint(reasoning.end)
    )
