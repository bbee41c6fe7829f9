"""The large or costly parts of the rules, of which a request has one copy for all its sequences."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sameseed.core.errors import RequestError
from sameseed.core.messages import Request
from sameseed.core.tokens.masks import Mask, mask_of
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.workers.rules.bad_words import BadWords, shared_bad_words, vocabulary_index

if TYPE_CHECKING:
    from sameseed.workers.rules.guide import Guide


class SharedRules:
    def __init__(self, request: Request, vocabulary: Vocabulary, *, drafting: bool = True) -> None:
        check_ids(request.stop_token_ids, vocabulary, "stop_token_ids")
        self._size = vocabulary.size
        self._ends = frozenset() if request.ignore_eos else vocabulary.end_tokens
        self._with_text: dict[tuple[int, ...], Mask] = {}
        self.endings = mask_of(vocabulary.end_tokens.union(request.stop_token_ids), vocabulary.size)
        self.bad_words = _bad_words(request, vocabulary)
        self._grammar = self._draft_grammar = None
        if request.grammar is not None:
            from sameseed.workers.rules.matching import Grammar  # llguidance is only needed for grammars

            self._grammar = Grammar(request.grammar, vocabulary, request.stop_token_ids)
            if drafting:
                self._draft_grammar = Grammar(request.grammar, vocabulary, request.stop_token_ids)

    @staticmethod
    def key(request: Request) -> object:
        """Sequences can share their rules if this is equal."""
        flags = (request.ignore_eos, request.skip_special_tokens)
        return request.grammar, request.bad_words, request.stop_token_ids, flags

    def guides(self, request: Request) -> "tuple[Guide | None, Guide | None]":
        """One for a sequence's reply, and one for its drafts."""
        if self._grammar is None:
            return None, None
        from sameseed.workers.rules.guide import Guide

        draft_guide = Guide(self._draft_grammar, request) if self._draft_grammar else None
        return Guide(self._grammar, request), draft_guide

    def with_text(self, marker: tuple[int, ...]) -> Mask:
        """All but the end tokens and a one-token marker, which a ban on "end" or "think" must leave."""
        if marker not in self._with_text:
            exempt = self._ends.union(marker if len(marker) == 1 else ())
            self._with_text[marker] = ~mask_of(exempt, self._size)
        return self._with_text[marker]


def build_tables(vocabulary: Vocabulary) -> None:
    """Do now what the first grammar or bad word would do while it held the GIL, and so every stream."""
    from sameseed.workers.rules.matching import grammar_tokenizer

    grammar_tokenizer(vocabulary)
    vocabulary_index(vocabulary, True)


def check_ids(tokens: Sequence[int], vocabulary: Vocabulary, param: str) -> None:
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
