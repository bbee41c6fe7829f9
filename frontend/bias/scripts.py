"""Which tokens can write a character of a Unicode script."""

import sys
from codecs import utf_8_decode
from functools import lru_cache

import numpy as np
import regex

from sameseed.core.errors import RequestError
from sameseed.core.tokens.masks import Flags
from sameseed.core.tokens.vocabulary import Vocabulary

CODE_POINTS = sys.maxunicode + 1
FIRST_OF_LENGTH = {2: 0x80, 3: 0x800, 4: 0x10000}


def script_tokens(name: str, vocabulary: Vocabulary) -> Flags:
    """The ordinary tokens that hold a character of the script, or end in the first bytes of one."""
    if not regex.fullmatch(r"[A-Za-z][A-Za-z_ -]{0,63}", name):
        raise _unknown(name)
    try:
        # Unicode ignores case and separators in these names; so does the cache.
        return _script_tokens(regex.sub(r"[_ -]", "", name).lower(), vocabulary)
    except regex.error:
        raise _unknown(name) from None


def _unknown(name: str) -> RequestError:
    message = f"ban_scripts: {name[:64]!r} is not the name of a Unicode script, such as 'Han' or 'Cyrillic'"
    return RequestError(message, "ban_scripts")


@lru_cache(maxsize=256)
def _script_tokens(name: str, vocabulary: Vocabulary) -> Flags:
    members = np.zeros(CODE_POINTS, np.bool_)
    for run in regex.compile(rf"\p{{Script={name}}}+").finditer(_every_character()):
        members[run.start() : run.end()] = True
    characters = _characters(vocabulary)
    flags = np.zeros(vocabulary.size, np.bool_)
    flags[characters.owners[members[characters.code_points]]] = True
    for token, possible in characters.unfinished.items():
        flags[token] |= members[possible].any()
    return flags


@lru_cache(maxsize=1)
def _every_character() -> str:
    return np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


class _Characters:
    """The code points in all tokens, with the token that owns each.

    For a token that ends inside a character, `unfinished` has the code points that it could become.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        texts = []
        self.unfinished: dict[int, slice] = {}
        for token, piece in enumerate(vocabulary.visible(skip_special_tokens=True)):
            text, used = utf_8_decode(piece, "ignore", False)
            texts.append(text)
            if used < len(piece):
                self.unfinished[token] = _completions(piece[used:])
        self.code_points = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
        self.owners = np.repeat(np.arange(vocabulary.size), list(map(len, texts)))


_characters = lru_cache(maxsize=4)(_Characters)


def _completions(start: bytes) -> slice:
    """The code points whose UTF-8 form begins with `start`."""
    length = 2 if start[0] < 0xE0 else 3 if start[0] < 0xF0 else 4
    known = start[0] & (0x7F >> length)
    for byte in start[1:]:
        known = known << 6 | byte & 0x3F
    missing_bits = 6 * (length - len(start))
    return slice(max(known << missing_bits, FIRST_OF_LENGTH[length]), (known + 1) << missing_bits)
