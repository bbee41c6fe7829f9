"""Turns a prompt (text, ids or a conversation) into token ids that fit the context."""

from sameseed.core.errors import RequestError
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import Prompt, RequestOptions

_LOWER_BOUND = " That is a lower bound: counting stopped early."


class PromptEncoder:
    """Encodes the prompts of one query. Errors name the request field `field`."""

    def __init__(self, options: RequestOptions, model: ServedModel, field: str) -> None:
        self._options, self._model, self._field = options, model, field
        self._context = model.context_length
        self._keep = _tokens_to_keep(options, model.context_length)
        self._keeps_end = options.truncation_side == "left"

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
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
        elif overlong := tokenizer.overlong_part(text, self._keep, self._keeps_end):
            text = overlong[0]
        ids = tokenizer.encode(text, add_special_tokens)
        return [tokenizer.bos] if not ids and tokenizer.bos is not None else ids

    def _render(self, conversation: Conversation) -> str:
        if (count := len(conversation.messages)) > self._context and not self._keep:
            raise self._too_long(count, _LOWER_BOUND)
        return self._model.template.render(conversation, self._field)

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Tokenizing megabytes takes seconds, so first see if the length or a part of the text overflows."""
        if (fewest := len(text) // self._model.vocabulary.longest) > 2 * self._context:
            raise self._too_long(fewest, _LOWER_BOUND)
        if overlong := self._model.tokenizer.overlong_part(text, self._context):
            raise self._too_long(overlong[1], _LOWER_BOUND)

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
    return keep
