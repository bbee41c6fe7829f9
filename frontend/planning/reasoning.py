"""Decides whether a reply reasons, whether its prompt has opened the reasoning, and its budget."""

import msgspec
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.core.messages import Reasoning, Request
from sameseed.core.tokens.markers import Markers
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import RequestOptions


def plan_reasoning(
    request: Request, chat: Conversation | None, options: RequestOptions, model: ServedModel
) -> Reasoning | None:
    asked, effort = options.reasoning_max_tokens, chat.reasoning_effort if chat else None
    if model.markers is None:
        if asked is not None:
            raise RequestError(
                "reasoning_max_tokens needs a model with reasoning markers.", "reasoning_max_tokens"
            )
        if effort not in (None, "none") and not model.template.reads("reasoning_effort"):
            raise RequestError("reasoning_effort needs a model that reasons.", "reasoning_effort")
        return None
    share = model.settings.reasoning_share
    budget: int | None
    if effort == "none":
        budget = 0  # some templates open the reasoning even with enable_thinking off
    elif asked is not None:
        budget = None if asked == -1 else asked
    else:
        budget = max(int(share * request.max_tokens), 1) if chat and share < 1 else None
    may_call = bool(chat and chat.callable_functions())
    reasoning = model.markers.reasoning(request.prompt, budget, may_call)
    if chat is None:
        # A text completion reasons only on request or if its prompt does. Else text could escape a grammar.
        return reasoning if asked is not None or reasoning.opened else None
    opened = reasoning.opened and not _is_only_quoted(model.markers, chat, model)
    return replace(reasoning, opened=opened, separator=model.separator)


def _is_only_quoted(markers: Markers, chat: Conversation, model: ServedModel) -> bool:
    """Whether the prompt's open start marker comes from the request's own text, such as a user's message."""
    continued = chat.messages[-1:] if chat.continue_final_message else []
    encoded, marker = msgspec.json.encode(chat), msgspec.json.encode(markers.start)[1:-1]
    if marker not in encoded:
        return False
    unquoted = msgspec.convert(_without(markers.start, msgspec.to_builtins(chat)), Conversation)
    messages = unquoted.messages[: len(chat.messages) - len(continued)] + continued
    return not markers.is_open_in(model.template.render(replace(unquoted, messages=messages), "messages"))


def _without(marker: str, value: object) -> object:
    if isinstance(value, dict):
        return {key: _without(marker, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(marker, item) for item in value]
    return value.replace(marker, "_") if isinstance(value, str) else value
