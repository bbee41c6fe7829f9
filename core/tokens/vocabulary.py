"""The bytes of every token (its *piece*). Detokenizing, stop strings, bans and grammars need no more."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec

from sameseed.core.checkpoint import Checkpoint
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
        tokenizer = checkpoint.read_json("tokenizer.json") or _converted_tokenizer(checkpoint)
        declared = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json(
            "tokenizer_config.json"
        )
        try:
            added = _added_tokens(tokenizer, declared)
            ids = _model_ids(tokenizer["model"]) | {token["content"]: token["id"] for token in added}
            pieces = _pieces(tokenizer, ids, added)[: checkpoint.text_config.get("vocab_size")]
        except (KeyError, TypeError) as error:
            raise SetupError(f"the tokenizer of {checkpoint.name!r} is malformed: {error!r}") from error
        named = {key: ids[name] for key in NAMED_TOKENS if (name := _name(declared.get(key))) in ids}
        special = {token["id"] for token in added if token.get("special")} | set(named.values())
        configs = (checkpoint.config, checkpoint.text_config, checkpoint.generation_config)
        ends = [named.get("eos_token"), *(config.get("eos_token_id") for config in configs)]
        return cls(pieces, frozenset(special), frozenset(token for end in ends for token in _listed(end)))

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

    @cached_property
    def _ordinary_pieces(self) -> tuple[bytes, ...]:
        return tuple(b"" if token in self.special else piece for token, piece in enumerate(self.pieces))

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        # On a duplicate the higher id wins, which prefers an ordinary token to its byte fallback.
        return {piece: token for token, piece in enumerate(self.pieces)}


def _converted_tokenizer(checkpoint: Checkpoint) -> dict[str, Any]:
    """The content of tokenizer.json for a model that has only the older tokenizer files."""
    if not any((checkpoint.folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
        raise SetupError(f"model {checkpoint.name!r} has no tokenizer.json")
    backend = getattr(checkpoint.load_tokenizer(), "backend_tokenizer", None)
    if backend is None:
        raise SetupError(f"the tokenizer of {checkpoint.name!r} cannot be converted to a tokenizer.json")
    return dict(json.loads(backend.to_str()))


def _model_ids(model: dict[str, Any]) -> dict[str, int]:
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {name: token for token, (name, _score) in enumerate(vocab)}


def _added_tokens(tokenizer: dict[str, Any], declared: dict[str, Any]) -> list[dict[str, Any]]:
    added = {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    for key, token in (declared.get("added_tokens_decoder") or {}).items():
        added[int(key)] = token | {"id": int(key)}
    return list(added.values())


def _pieces(tokenizer: dict[str, Any], ids: dict[str, int], added: list[dict[str, Any]]) -> list[bytes]:
    kinds = set(_decoder_kinds(tokenizer.get("decoder") or tokenizer.get("pre_tokenizer") or {}))
    to_bytes: Callable[[str], bytes]
    if "ByteLevel" in kinds:
        to_bytes, literal = _byte_level_piece, added
    elif kinds & {"Metaspace", "ByteFallback", "Replace"}:
        to_bytes, literal = _sentencepiece_piece, [token for token in added if token.get("special")]
    else:
        raise SetupError("the model's tokenizer is neither byte-level BPE nor SentencePiece")
    pieces = [b""] * (max(ids.values()) + 1)
    for name, token in ids.items():
        pieces[token] = to_bytes(name)
    for entry in literal:
        pieces[entry["id"]] = entry["content"].encode()
    return pieces


def _decoder_kinds(decoder: dict[str, Any]) -> Iterator[str]:
    yield decoder.get("type", "")
    for inner in decoder.get("decoders") or decoder.get("pretokenizers") or ():
        yield from _decoder_kinds(inner)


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


def _name(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
