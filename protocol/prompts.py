"""A prompt in any form, as the ids that the model reads."""

from sameseed.protocol.chat.conversation import Conversation
from sameseed.protocol.errors import RequestError
from sameseed.protocol.model import ServedModel
from sameseed.protocol.query import Options, Prompt
from sameseed.protocol.tokenizer import too_long


def encode_prompt(prompt: Prompt, options: Options, model: ServedModel, field: str) -> tuple[int, ...]:
    """Raises `RequestError` unless the ids leave room for a reply, and for the part of it that is given."""
    ids = prompt if isinstance(prompt, list) else _encode_text(prompt, options, model, field)
    if not ids:
        raise RequestError(f"{field} is empty.", field)
    ids = _truncated(ids, options, model.context_length)
    given = len(options.completion_token_ids)
    if len(ids) >= model.context_length:
        raise too_long(len(ids), model.context_length, field)
    if len(ids) + given > model.context_length:
        detail = f" That counts {len(ids)} in {field} and {given} in completion_token_ids."
        raise too_long(len(ids) + given, model.context_length, "completion_token_ids", detail)
    model.check_ids(ids, field)
    return tuple(ids)


def _encode_text(prompt: str | Conversation, options: Options, model: ServedModel, field: str) -> list[int]:
    tokenizer, is_text = model.tokenizer, isinstance(prompt, str)
    text = prompt if isinstance(prompt, str) else model.template.render(prompt, field)
    if options.truncate_prompt_tokens is None:
        tokenizer.refuse_if_hopeless(text, model.context_length, field)
    # A chat template writes its own special tokens.
    ids = tokenizer.encode(
        text, is_text if options.add_special_tokens is None else options.add_special_tokens
    )
    return [tokenizer.bos] if not ids and tokenizer.bos is not None else ids


def _truncated(ids: list[int], options: Options, context_length: int) -> list[int]:
    keep = options.truncate_prompt_tokens
    if keep is None:
        return ids
    if keep == 0:
        raise RequestError(
            "truncate_prompt_tokens must be at least 1, or -1 for what fits.", "truncate_prompt_tokens"
        )
    if keep == -1:
        keep = context_length - (options.max_tokens or 1)
        if keep < 1:
            raise RequestError("max_tokens leaves no room for any prompt.", "truncate_prompt_tokens")
    return ids[-keep:] if options.truncation_side == "left" else ids[:keep]
