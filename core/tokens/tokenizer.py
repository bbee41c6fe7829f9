"""Text to token ids. It releases the GIL, and can tell that a huge text is too long from a part of it."""

from typing import Any

# Generous: ordinary text has about four characters for each token.
_CHARACTERS_FOR_A_TOKEN = 16
_MARGIN = 4096  # characters; the tokens next to a cut may differ from those of the whole text


class Tokenizer:
    def __init__(self, pretrained: Any, config: dict[str, Any], size: int) -> None:
        self.pretrained = pretrained
        # transformers' wrapper reconfigures the backend on each call, which is not thread-safe.
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        candidates = (pretrained.bos_token_id, config.get("bos_token_id"))
        self.bos = next((token for token in candidates if isinstance(token, int) and 0 <= token < size), None)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self._encoding(text, add_special_tokens).ids
        if add_special_tokens and ids[:2] == [self.bos, self.bos] and self._adds_bos():
            del ids[0]  # the text, often a rendered chat, already began with BOS
        return ids

    def decode(self, ids: list[int]) -> str:
        """The inverse of `encode`. Unlike a reply's text, it drops the space that SentencePiece prepends."""
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def overlong_part(self, text: str, tokens: int, from_end: bool = False) -> tuple[str, int] | None:
        """A prefix (or suffix) of `text` with well over `tokens` tokens, and its token count, if any."""
        length = _CHARACTERS_FOR_A_TOKEN * tokens + _MARGIN
        while length < len(text):
            part = text[-length:] if from_end else text[:length]
            if (count := len(self._encoding(part, False))) > 2 * tokens + 16:
                return part, count
            length *= 2
        return None

    def _adds_bos(self) -> bool:
        return bool(self._encoding("", True).ids[:1] == [self.bos])

    def _encoding(self, text: str, add_special_tokens: bool) -> Any:
        # Only the batch methods release the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
