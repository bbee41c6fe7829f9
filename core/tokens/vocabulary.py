"""The bytes of every token (its *piece*). Detokenizing, stop strings, bans and grammars need no more."""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import msgspec

from sameseed.core.checkpoint import Checkpoint, files
from sameseed.core.checkpoint.fields import AddedToken, TokenizerFields, TokenizerModel, TokenizerStep
from sameseed.core.checkpoint.generation import listed
from sameseed.core.errors import SetupError

BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


class Vocabulary:
    """`special` tokens are those that `skip_special_tokens` leaves out. They include the end (EOS) tokens."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        special: frozenset[int] = frozenset(),
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        self.pieces = tuple(pieces)
        self.size = len(self.pieces)
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < self.size)
        self.special = frozenset(token for token in special if token < self.size) | self.end_tokens

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Vocabulary":
        tokenizer, declared = checkpoint.tokenizer_fields(), checkpoint.declared_tokens()
        added: dict[int, AddedToken] = {token.id: token for token in tokenizer.added_tokens or ()}
        added |= declared.added_tokens_decoder or {}
        ids = _model_ids(tokenizer.model) | {token.content: id_ for id_, token in added.items()}
        pieces = _pieces(tokenizer, ids, added)[: checkpoint.text_config.get("vocab_size")]
        named = {key: ids[name] for key in NAMED_TOKENS if (name := _name(getattr(declared, key))) in ids}
        special = {id_ for id_, token in added.items() if token.special} | set(named.values())
        ends = [*listed(named.get("eos_token")), *checkpoint.generation.end_tokens]
        for config in (checkpoint.config, checkpoint.text_config):
            ends += listed(config.get("eos_token_id"))
        return cls(pieces, frozenset(special), frozenset(ends))

    @cached_property
    def digest(self) -> bytes:
        content = (self.pieces, sorted(self.special), sorted(self.end_tokens))
        return hashlib.sha256(msgspec.msgpack.encode(content)).digest()

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.pieces))

    def visible(self, skip_special_tokens: bool) -> tuple[bytes, ...]:
        """What each token adds to a reply's text."""
        return self._ordinary_pieces if skip_special_tokens else self.pieces

    def decode(self, tokens: Iterable[int], skip_special_tokens: bool = True) -> str:
        pieces = self.visible(skip_special_tokens)
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    def spell(self, data: bytes) -> list[int]:
        """Tokenize `data` by greedy longest match. Bytes that no token covers are skipped."""
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self.longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._by_piece), start + 1)
            if data[start:end] in self._by_piece:
                tokens.append(self._by_piece[data[start:end]])
            start = end
        return tokens

    def split_at_special(self, text: str) -> list[str]:
        """`text` in parts, each of which is either a special token's name or holds none."""
        return [part for part in self._special_names.split(text) if part]

    def has_special(self, text: str) -> bool:
        return self._special_names.search(text) is not None

    @cached_property
    def _special_names(self) -> re.Pattern[str]:
        names = {self.pieces[token].decode(errors="replace") for token in self.special} - {""}
        return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")

    @cached_property
    def _ordinary_pieces(self) -> tuple[bytes, ...]:
        return tuple(b"" if token in self.special else piece for token, piece in enumerate(self.pieces))

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        # On a duplicate the higher id wins, which prefers an ordinary token to its byte fallback.
        return {piece: token for token, piece in enumerate(self.pieces)}


def _model_ids(model: TokenizerModel) -> dict[str, int]:
    vocab = model.vocab
    return vocab if isinstance(vocab, dict) else {name: token for token, (name, _score) in enumerate(vocab)}


def _pieces(tokenizer: TokenizerFields, ids: dict[str, int], added: dict[int, AddedToken]) -> list[bytes]:
    kinds = set((tokenizer.decoder or tokenizer.pre_tokenizer or TokenizerStep()).kinds())
    to_bytes: Callable[[str], bytes]
    if "ByteLevel" in kinds:
        to_bytes, literal = _byte_level_piece, added
    elif kinds & {"Metaspace", "ByteFallback", "Replace"}:
        to_bytes, literal = (
            _sentencepiece_piece,
            {id_: token for id_, token in added.items() if token.special},
        )
    else:
        raise SetupError(f"{files.TOKENIZER}: decoder: it is neither byte-level BPE nor SentencePiece")
    pieces = [b""] * (max([*ids.values(), *added]) + 1)
    for name, token in ids.items():
        pieces[token] = to_bytes(name)
    for token, entry in literal.items():
        pieces[token] = entry.content.encode()
    return pieces


# Byte-level BPE writes the bytes that Latin-1 cannot print as U+0100 and up.
_UNPRINTABLE = {0x100 + rank: byte for rank, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}


def _byte_level_piece(name: str) -> bytes:
    try:
        return name.translate(_UNPRINTABLE).encode("latin-1")
    except UnicodeEncodeError:
        return name.encode()


def _sentencepiece_piece(name: str) -> bytes:
    byte = BYTE_PIECE.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()


def _name(token: str | AddedToken | None) -> str | None:
    return token.content if isinstance(token, AddedToken) else token
