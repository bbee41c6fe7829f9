"""Turns a prompt (text, ids or a conversation) into token ids that fit the context."""

from http import HTTPStatus

from sameseed.core.errors import RequestError
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import Prompt, RequestOptions

_LOWER_BOUND = " That is a lower bound: counting stopped early."
_MARGIN = 1024  # tokens; those next to a cut may differ from those of the whole text


class PromptEncoder:
    """Encodes the prompts of one query. Errors name the request field `field`."""

    def __init__(self, options: RequestOptions, model: ServedModel, field: str) -> None:
        self._options, self._model, self._field = options, model, field
        self._context = model.context_length
        self._keep = _tokens_to_keep(options, model.context_length)
        self._keeps_end = options.truncation_side == "left"

    def encode_all(self, prompts: list[Prompt], max_tokens: int | None) -> list[tuple[int, ...]]:
        """`max_tokens` limits several prompts together. A single one has only to fit the context."""
        if len(prompts) == 1:
            return [self._encode(prompts[0])]
        encoded, total = [], 0
        for index, prompt in enumerate(prompts):
            try:
                encoded.append(self._encode(prompt))
            except RequestError as error:
                message = f"{error.message} This is about {self._field}[{index}]."
                raise RequestError(message, error.param, error.status, error.code) from None
            total += len(encoded[-1])
            if max_tokens is not None and total > max_tokens:
                message = f"{self._field} has more than {max_tokens} tokens in all. Split the request."
                raise RequestError(message, self._field, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        return encoded

    def _encode(self, prompt: Prompt) -> tuple[int, ...]:
        """Raises `RequestError` unless the context has room for a reply and `completion_token_ids`."""
        ids = prompt if isinstance(prompt, list) else self._tokenize(prompt)
        if not ids:
            raise RequestError(f"{self._field} is empty.", self._field)
        if self._keep:
            ids = ids[-self._keep :] if self._keeps_end else ids[: self._keep]
        if len(ids) >= self._context:
            raise self._too_long(len(ids))
        if len(ids) + (given := len(self._options.completion_token_ids)) > self._context:
            detail = f" That counts {len(ids)} in {self._field} and {given} in completion_token_ids."
            raise self._too_long(len(ids) + given, detail, "completion_token_ids")
        self._model.check_ids(ids, self._field)
        return tuple(ids)

    def _tokenize(self, prompt: str | Conversation) -> list[int]:
        tokenizer, add_special_tokens = self._model.tokenizer, self._options.add_special_tokens
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)  # a chat template writes its own
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        if not self._keep:
            self._refuse_if_far_too_long(text)
        elif overlong := self._overlong_part(text, self._keep, self._keeps_end):
            text = overlong[0]
        ids = self._model.encode(text, add_special_tokens, self._field)
        return [tokenizer.bos] if not ids and tokenizer.bos is not None else ids

    def _render(self, conversation: Conversation) -> str:
        if (count := len(conversation.messages)) > self._context and not self._keep:
            raise self._too_long(count, _LOWER_BOUND)
        return self._model.template.render(conversation, self._field)

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenizing megabytes takes seconds, so first see if the length or a part of the text overflows."""
        if (fewest := len(text) // self._model.vocabulary.longest) > 2 * self._context:
            raise self._too_long(fewest, _LOWER_BOUND)
        if overlong := self._overlong_part(text, self._context):
            raise self._too_long(overlong[1], _LOWER_BOUND)

    def _overlong_part(self, text: str, tokens: int, from_end: bool = False) -> tuple[str, int] | None:
        """As the tokenizer's method, but it reads no more than `max_text_bytes`."""
        tokenizer, limit = self._model.tokenizer, self._model.max_text_bytes
        end = slice(-limit, None) if from_end else slice(limit)
        part = text[end].encode()[end].decode(errors="ignore")
        if (overlong := tokenizer.overlong_part(part, tokens, from_end)) or len(part) == len(text):
            return overlong
        count = len(tokenizer.encode(part, add_special_tokens=False))
        return (part, count) if count > tokens + _MARGIN else None

    def _too_long(self, count: int, detail: str = "", field: str | None = None) -> RequestError:
        # LangChain and LiteLLM detect a context overflow by this wording.
        message = f"prompt is too long: {count} tokens. "
        message += f"This model's maximum context length is {self._context} tokens.{detail}"
        return RequestError(message, field or self._field, code="context_length_exceeded")


def _tokens_to_keep(options: RequestOptions, context_length: int) -> int | None:
    keep, field = options.truncate_prompt_tokens, "truncate_prompt_tokens"
    if keep == 0:
        raise RequestError(f"{field} must be at least 1, or -1 for what fits.", field)
    if keep == -1 and (keep := context_length - (options.max_tokens or 1)) < 1:
        raise RequestError(f"{field} would keep nothing, since max_tokens takes the whole context.", field)
    if keep is None and options.truncation_side == "right":
        raise RequestError(f"truncation_side needs {field}.", "truncation_side")
    return keep if keep and keep < context_length else None  # more would not fit, so nothing is cut
