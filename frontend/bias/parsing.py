"""Read the raw JSON of `logit_bias`.

A fast path reads the usual valid lists. Anything else goes to a slow path, which defines what is valid and
names the entry at fault.
"""

import hashlib
import json
from operator import itemgetter
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from sameseed.core.errors import RequestError
from sameseed.core.messages import PackedBias
from sameseed.core.tokens.packing import pack_bias
from sameseed.core.tokens.vocabulary import Vocabulary

PARAM = "logit_bias"
BAN, MAX_BIAS = -100, 100
_SPARE_MARKS = 1 << 17  # so that a list with a few entries too many gets an error that names one

Entries = tuple[NDArray[np.int64], NDArray[np.float64]]
_Digits = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,18}\Z")]
_OBJECT = msgspec.json.Decoder(dict[int, float])
_PAIRS = msgspec.json.Decoder(list[tuple[int | _Digits, float]])


def raw_digest(raw: bytes, vocabulary: Vocabulary) -> bytes:
    """A cache key for a list, computed without parsing it."""
    digest = hashlib.sha256(vocabulary.digest)
    digest.update(raw)
    return digest.digest()


def normalize(raw: bytes, vocabulary_size: int) -> PackedBias | None:
    """Check and pack a list. A bias of 0 is kept, since it replaces a preset's."""
    raw = bytes(raw)
    # An entry has at most 3 of these. Parsing millions would take hundreds of megabytes.
    if sum(map(raw.count, b",[{")) > 3 * vocabulary_size + _SPARE_MARKS:
        raise RequestError(f"{PARAM} has more entries than the vocabulary's {vocabulary_size} tokens", PARAM)
    ids, biases = _read_quickly(raw, vocabulary_size) or _read_carefully(raw, vocabulary_size)
    banned, named = np.zeros((2, vocabulary_size), np.bool_)
    values = np.zeros(vocabulary_size, np.float32)
    banned[ids], named[ids], values[ids] = biases == BAN, True, biases
    return pack_bias(banned, named, values, PARAM)


def _read_quickly(raw: bytes, size: int) -> Entries | None:
    try:
        ids, biases = _read_object(raw) if raw.lstrip().startswith(b"{") else _read_pairs(raw)
    except (ValueError, OverflowError, msgspec.DecodeError):
        return None
    in_range = ((ids >= 0) & (ids < size) & (np.abs(biases) <= MAX_BIAS)).all()
    return (ids, biases) if in_range and np.bincount(ids).max(initial=0) <= 1 else None


def _read_object(raw: bytes) -> Entries:
    entries = _OBJECT.decode(raw)
    if len(entries) != raw.count(b":") or b'"-' in raw or b"\\" in raw:
        raise ValueError("a key is repeated, or may have a sign")
    return np.fromiter(entries, np.int64), np.fromiter(entries.values(), np.float64)


def _read_pairs(raw: bytes) -> Entries:
    pairs = _PAIRS.decode(raw.replace(b"false", b" -100 "))
    ids = np.fromiter(map(int, map(itemgetter(0), pairs)), np.int64)
    return ids, np.fromiter(map(itemgetter(1), pairs), np.float64)


class _Object(list[tuple[str, Any]]):
    """A JSON object's items, repeated keys included."""


def _read_carefully(raw: bytes, size: int) -> Entries:
    try:
        content = json.loads(raw.decode(), object_pairs_hook=_Object)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{PARAM} is not valid JSON: {error}", PARAM) from error
    if not isinstance(content, list | None):
        raise RequestError(f"{PARAM} must be an object of id: bias, or a list of [id, bias] pairs", PARAM)
    as_pairs = not isinstance(content, _Object)
    biases: dict[int, float] = {}
    for index, entry in enumerate(content or ()):
        try:
            token, bias = _read_entry(entry, size, as_pairs)
            if token in biases:
                raise ValueError(f"token id {token} is given twice")
        except ValueError as error:
            raise RequestError(f"{PARAM}[{index if as_pairs else _show(entry[0])}]: {error}", PARAM) from None
        biases[token] = bias
    return np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float64)


def _read_entry(entry: Any, size: int, as_pairs: bool) -> tuple[int, float]:
    if type(entry) not in (list, tuple) or len(entry) != 2:
        raise ValueError(f"{_show(entry)} is not an [id, bias] pair")
    key, bias = entry
    token = _read_id(key, size)
    if bias is False and as_pairs:
        return token, BAN
    if type(bias) not in (int, float) or not abs(bias) <= MAX_BIAS:
        raise ValueError(f"the bias of token id {token} must be a number from -100 to 100, not {_show(bias)}")
    return token, bias


def _read_id(key: Any, size: int) -> int:
    if type(key) is not int and not (type(key) is str and key.isascii() and key.isdigit()):
        raise ValueError(f"{_show(key)} is not a token id, which is an integer or a string of digits")
    token = int(str(key).lstrip("0")[:20] or 0)
    if not 0 <= token < size:
        raise ValueError(f"token id {_show(key)} is outside the vocabulary, whose ids are 0 to {size - 1}")
    return token


def _show(value: Any) -> str:
    text = "an object" if isinstance(value, _Object) else json.dumps(value)
    return text if len(text) <= 40 else text[:37] + "..."
