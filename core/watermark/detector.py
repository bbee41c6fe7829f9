"""Test whether tokens were sampled with a watermark key. This needs no model weights."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from sameseed.core.checkpoint import Checkpoint, open_checkpoint
from sameseed.core.errors import RequestError, SetupError
from sameseed.core.settings import Settings
from sameseed.core.settings.configuration import make_settings
from sameseed.core.watermark.gamma import gamma_tail
from sameseed.core.watermark.keys import read_keys
from sameseed.core.watermark.noise import uniforms, words

FALSE_POSITIVE_RATE = 0.01
DEFAULTS = Settings()


class Detection(msgspec.Struct, frozen=True):
    score: float
    p_value: float  # the chance that unmarked tokens score this high
    num_scored_tokens: int
    is_watermarked: bool


class Detector:
    def __init__(self, settings: Settings) -> None:
        self._keys = read_keys(settings)
        if not self._keys:
            raise SetupError("watermark_key_file must be set to detect a watermark")
        alpha = settings.watermark_alpha
        self._weights = (1.0,) if len(self._keys) == 1 else (1 - alpha, alpha)
        self._width = settings.watermark_context_width

    def detect(self, token_ids: Sequence[int]) -> Detection:
        """Score a reply's ids, without its prompt."""
        contexts, tokens = _first_occurrences(_as_array(token_ids), self._width)
        score = 0.0
        for key, weight in zip(self._keys, self._weights, strict=True):
            draws = uniforms(words(key, contexts, tokens)).astype(np.float64)
            score -= weight * float(np.log1p(-draws).sum())
        variance = sum(weight**2 for weight in self._weights)
        p_value = gamma_tail(len(tokens) / variance, score / variance)
        return Detection(score, p_value, len(tokens), p_value <= FALSE_POSITIVE_RATE)

    def detect_text(self, text: str, tokenizer: Any) -> Detection:
        """Score a reply's text. Evidence is lost where it tokenizes differently from the sampled ids."""
        text = text.encode(errors="replace").decode()  # tokenizers refuse lone surrogates
        return self.detect(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def detect_watermark(
    reply: str | Sequence[int],
    *,
    watermark_key_file: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    watermark_algorithm: Literal["gumbel", "dual_key_gumbel"] = DEFAULTS.watermark_algorithm,
    watermark_alpha: float = DEFAULTS.watermark_alpha,
    watermark_context_width: int = DEFAULTS.watermark_context_width,
) -> Detection:
    """Look for a watermark in a reply's token ids, or in its text, for which `model` gives the tokenizer.

    The watermark settings must be those of the server that wrote the reply.
    """
    settings = make_settings(
        watermark_key_file=os.fspath(watermark_key_file),
        watermark_algorithm=watermark_algorithm,
        watermark_alpha=watermark_alpha,
        watermark_context_width=watermark_context_width,
    )
    detector = Detector(settings)
    if not isinstance(reply, str):
        return detector.detect(reply)
    if model is None:
        raise SetupError("model must be set to detect a watermark in text, which needs its tokenizer")
    return detector.detect_text(reply, _tokenizer(open_checkpoint(os.fspath(model), revision)))


_tokenizer = lru_cache(maxsize=1)(Checkpoint.load_tokenizer)  # callers tend to check many texts in a row


def _as_array(token_ids: Sequence[int]) -> NDArray[np.int64]:
    for index, token in enumerate(token_ids):
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < 1 << 31:
            raise RequestError(f"token_ids[{index}] is not a token id: {token!r:.40}", "token_ids")
    return np.array(token_ids, np.int64)


def _first_occurrences(tokens: NDArray[np.int64], width: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each distinct context, and the token after its first occurrence. Repeats are not new evidence."""
    padded = np.concatenate([np.full(width, -1), tokens])
    contexts = np.lib.stride_tricks.sliding_window_view(padded, width)[:-1]
    as_strings = contexts.astype(np.int32, order="C").view(f"V{4 * width}").ravel()
    first = np.sort(np.unique(as_strings, return_index=True)[1])
    return contexts[first], tokens[first]
