"""Ban the tokens that would complete a word, however the text so far was split into tokens."""

from bisect import bisect_left
from functools import lru_cache

import numpy as np

from sameseed.protocol.bias.masks import Flags, Mask, pack
from sameseed.protocol.text.phrases import Phrases
from sameseed.protocol.vocabulary import Vocabulary

CACHED_MASKS = 512  # for each list of words; 10 MB with 152,000 tokens
SEPARATOR = 256


class BadWords:
    """An automaton over bytes, whose state is the longest end of the text that could grow into a word."""

    def __init__(self, words: tuple[bytes, ...], vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._words = Phrases(words)
        self._index = _index(vocabulary, skip_special_tokens)
        self._always = self._index.containing(self._words.sorted)
        self.bans = lru_cache(maxsize=CACHED_MASKS)(self._bans)
        self._completing = lru_cache(maxsize=CACHED_MASKS)(self._find_completing)

    def after(self, state: bytes, token: int) -> bytes:
        return self._words.tail(state + self._index.pieces[token])

    def _bans(self, state: bytes) -> Mask:
        bans = self._always
        while state:
            if (completing := self._completing(state)) is not None:
                bans = bans | completing
            state = self._words.tail(state[1:])
        return bans

    def _find_completing(self, start: bytes) -> Mask | None:
        """The tokens that begin with the rest of a word that begins with `start`."""
        words = self._words.sorted[_starting_with(self._words.sorted, start)]
        rests = [word[len(start) :] for word in words if 0 < len(word) - len(start) <= self._index.longest]
        return self._index.starting_with(rests)


class _Index:
    """A vocabulary's pieces, sorted for searches by prefix and laid end to end for searches inside them."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self.pieces = pieces = vocabulary.visible(skip_special_tokens)
        self.longest = vocabulary.longest
        order = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._order, self._sorted = np.array(order), [pieces[token] for token in order]
        self._ends = np.cumsum([len(piece) + 1 for piece in pieces]) - 1
        self._bytes = np.frombuffer(b"\0".join(pieces) + b"\0", np.uint8).astype(np.int16)
        self._bytes[self._ends] = SEPARATOR

    def starting_with(self, prefixes: list[bytes]) -> Mask | None:
        spans = [
            span for prefix in prefixes if (span := _starting_with(self._sorted, prefix)).start < span.stop
        ]
        if not spans:
            return None
        flags = self._no_tokens()
        for span in spans:
            flags[self._order[span]] = True
        return pack(flags)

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


def _starting_with(items: list[bytes], prefix: bytes) -> slice:
    first = bisect_left(items, prefix)
    if first == len(items) or not items[first].startswith(prefix):
        return slice(first, first)
    return slice(first, bisect_left(items, True, first, key=lambda item: not item.startswith(prefix)))


_index = lru_cache(maxsize=4)(_Index)
shared_bad_words = lru_cache(maxsize=8)(BadWords)
