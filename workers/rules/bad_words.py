"""Ban the tokens that would complete a word, however the text so far was split into tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from sameseed.core.tokens.masks import Flags, Mask, pack
from sameseed.core.tokens.phrases import Phrases
from sameseed.core.tokens.vocabulary import Vocabulary

# For each list of words. A mask is 19 kB with 152,000 tokens.
CACHED_STATES, CACHED_STARTS = 256, 1024
SEPARATOR = 256


class BadWords:
    """An automaton over bytes, whose state is the longest end of the text that could grow into a word."""

    def __init__(self, words: tuple[bytes, ...], vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._words = Phrases(words)
        self._index = vocabulary_index(vocabulary, skip_special_tokens)
        self._always = self._index.containing(self._words.sorted)
        self.bans = lru_cache(maxsize=CACHED_STATES)(self._bans)
        self._completing = lru_cache(maxsize=CACHED_STARTS)(
            partial(self._index.completing, self._words.sorted)
        )

    def after(self, state: bytes, token: int) -> bytes:
        return self._words.tail(state + self._index.pieces[token])

    def _bans(self, state: bytes) -> Mask:
        bans = self._always
        while state:
            if (completing := self._completing(state)) is not None:
                bans = bans | completing
            state = self._words.tail(state[1:])
        return bans


class _Index:
    """A vocabulary's pieces, sorted for searches by prefix and laid end to end for searches inside them."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self.pieces = pieces = vocabulary.visible(skip_special_tokens)
        order = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._order, self._sorted = np.array(order), [pieces[token] for token in order]
        self._ends = np.cumsum([len(piece) + 1 for piece in pieces]) - 1
        self._bytes = np.frombuffer(b"\0".join(pieces) + b"\0", np.uint8).astype(np.int16)
        self._bytes[self._ends] = SEPARATOR

    def completing(self, words: list[bytes], start: bytes) -> Mask | None:
        """The tokens that begin with the rest of a word, of those that begin with `start`."""
        spans = list(self._join(words, start))
        if not spans:
            return None
        flags = self._no_tokens()
        for span in spans:
            flags[self._order[span]] = True
        return pack(flags)

    def _join(self, words: list[bytes], start: bytes) -> Iterator[slice]:
        """Merge the sorted words with the sorted pieces, leaping over the words that no piece can finish."""
        pieces, index = self._sorted, bisect_right(words, start)
        while index < len(words) and words[index].startswith(start):
            rest = words[index][len(start) :]
            first = bisect_left(pieces, rest)
            if first == len(pieces):
                return
            piece = pieces[first]
            if piece.startswith(rest):
                yield slice(first, _end_of_run(pieces, rest, first))
                index += 1
            else:
                differs = next(at for at, byte in enumerate(rest) if byte != piece[at])
                index = bisect_left(words, start + piece[: differs + 1], index)

    def containing(self, words: list[bytes]) -> Mask:
        """Walk the words' trie from every byte of every piece at once, one level at a time."""
        flags = self._no_tokens()
        places = np.arange(len(self._bytes), dtype=np.int32)
        nodes = np.zeros_like(places)
        level, depth = {b"": 0}, 0
        while len(places) and (words := [word for word in words if len(word) > depth]):
            depth += 1
            below = {prefix: node for node, prefix in enumerate({word[:depth] for word in words})}
            children = np.full((len(level), SEPARATOR + 1), -1, np.int32)
            for prefix, node in below.items():
                children[level[prefix[:-1]], prefix[-1]] = node
            nodes = children[nodes, self._bytes[places]]
            places, nodes = places[nodes >= 0], nodes[nodes >= 0]
            whole = np.isin(nodes, [below[word] for word in words if len(word) == depth])
            flags[np.searchsorted(self._ends, places[whole])] = True
            places, nodes, level = places[~whole] + 1, nodes[~whole], below
        return pack(flags)

    def _no_tokens(self) -> Flags:
        return np.zeros(len(self.pieces), np.bool_)


def _end_of_run(pieces: list[bytes], prefix: bytes, first: int) -> int:
    return bisect_right(pieces, prefix, first, key=lambda piece: piece[: len(prefix)])


vocabulary_index = lru_cache(maxsize=4)(_Index)
shared_bad_words = lru_cache(maxsize=8)(BadWords)
