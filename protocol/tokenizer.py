"""Text to token ids, without holding the GIL and without reading far into a text that cannot fit."""

from typing import Any

from sameseed.protocol.errors import RequestError

# Ordinary text needs about four characters for a token, so few prompts that fit are longer than this.
_CHARACTERS_FOR_A_TOKEN = 16


class Tokenizer:
    def __init__(self, pretrained: Any, config: dict[str, Any], size: int) -> None:
        self.pretrained = pretrained
        # transformers' wrapper reconfigures the backend on each call, which threads cannot share.
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        candidates = (pretrained.bos_token_id, config.get("bos_token_id"))
        self.bos = next((token for token in candidates if isinstance(token, int) and 0 <= token < size), None)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self._encoding(text, add_special_tokens).ids
        if add_special_tokens and ids[:2] == [self.bos, self.bos] and self._adds_bos():
            del ids[0]  # the text, often a rendered chat, brought its own
        return ids

    def decode(self, ids: list[int]) -> str:
        """The inverse of `encode`. Unlike a reply's text, it drops the space that SentencePiece prepends."""
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def refuse_if_hopeless(self, text: str, context_length: int, field: str) -> None:
        """Refuse a text as soon as a part of it is far too long, which takes a fraction of the time."""
        length = _CHARACTERS_FOR_A_TOKEN * context_length
        while length < len(text):
            count = len(self._encoding(text[:length], False))
            if count > 2 * context_length:
                raise too_long(count, context_length, field, f" Counting stopped after {length} characters.")
            length *= 2

    def _adds_bos(self) -> bool:
        return bool(self._encoding("", True).ids[:1] == [self.bos])

    def _encoding(self, text: str, add_special_tokens: bool) -> Any:
        # Only the batch methods release the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]


def too_long(count: int, context_length: int, field: str, detail: str = "") -> RequestError:
    """LangChain and LiteLLM recognise these words."""
    message = (
        f"prompt is too long: {count} tokens. This model's maximum context length is {context_length} tokens."
    )
    return RequestError(message + detail, field, code="context_length_exceeded")
