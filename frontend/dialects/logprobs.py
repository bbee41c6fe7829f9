"""Log probabilities in OpenAI's two shapes, and in vLLM's for prompts."""

import codecs
from collections.abc import Iterable, Sequence

from msgspec import Raw

from sameseed.core.messages import Logprob
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.body.wire import Json, encode

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def finite(value: float) -> float:
    return value if value > _FLOOR else _FLOOR


class LogprobWriter:
    """Each token's entry is encoded at once: as Python objects, it would take five times the memory."""

    def __init__(self, vocabulary: Vocabulary, tokens_as_ids: bool = False) -> None:
        self._pieces, self._tokens_as_ids = vocabulary.pieces, tokens_as_ids

    def name(self, token: int) -> str:
        if self._tokens_as_ids:
            return f"token_id:{token}"
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:  # names are dict keys, and U+FFFD would make partial characters collide
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    def for_chat(self, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> list[Raw]:
        return [Raw(encode(self._with_top(*pair))) for pair in zip(tokens, logprobs, strict=True)]

    def for_completion(
        self, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]
    ) -> Json:
        return {
            "tokens": [self.name(token) for token in tokens],
            "token_logprobs": [logprob and finite(logprob.value) for logprob in logprobs],
            "top_logprobs": [
                logprob and Raw(encode(self._by_name([*logprob.top, (token, logprob.value)])))
                for token, logprob in zip(tokens, logprobs, strict=True)
            ],
            "text_offset": offsets,
        }

    def for_prompt(self, prompt: Sequence[int], logprobs: Sequence[Logprob]) -> list[Raw | None]:
        """The first entry is None, since the first token has no logprob."""
        return [None, *(Raw(encode(self._by_id(*pair))) for pair in zip(prompt[1:], logprobs, strict=True))]

    def _bytes(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""  # a padding id has no bytes

    def _entry(self, token: int, value: float) -> Json:
        return {"token": self.name(token), "logprob": finite(value), "bytes": list(self._bytes(token))}

    def _with_top(self, token: int, logprob: Logprob) -> Json:
        top = [self._entry(*other) for other in logprob.top]
        return self._entry(token, logprob.value) | {"top_logprobs": top}

    def _by_name(self, candidates: list[tuple[int, float]]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in candidates:
            named.setdefault(self.name(token), finite(value))
        return named

    def _by_id(self, token: int, logprob: Logprob) -> Json:
        ranked = [(other, value, rank) for rank, (other, value) in enumerate(logprob.top, 1)]
        return {
            str(candidate): {"logprob": finite(value), "rank": rank, "decoded_token": self.name(candidate)}
            for candidate, value, rank in [(token, logprob.value, logprob.rank), *ranked]
        }


class Offsets:
    """Where each token begins in a text, in characters."""

    def __init__(self, pieces: Sequence[bytes], start: int = 0) -> None:
        self._pieces, self.position = pieces, start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self.position)
            self.position += len(self._decoder.decode(self._pieces[token]))
        return offsets
