"""Validates a query, resolves its defaults, and makes one engine request for each choice of each prompt."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.core.messages import PackedBias, Reasoning, Request
from sameseed.core.seeds import choice_seeds
from sameseed.core.settings import Settings
from sameseed.frontend.chat.call_grammar import is_special
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.chat.formats import HERMES, ToolFormat
from sameseed.frontend.planning.constraint import format_grammar, tool_grammar
from sameseed.frontend.planning.leniency import lenient_grammar
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.prompts import PromptEncoder
from sameseed.frontend.planning.query import Query, RequestOptions


@dataclass(frozen=True)
class RequestPlan:
    request_id: str
    query: Query
    requests: list[Request]  # the first prompt's choices, then the second's, and so on
    tool_format: ToolFormat | None = None  # set if the reply may call tools
    tool_names: set[str] = field(default_factory=set)
    unenforced_keywords: list[str] = field(default_factory=list)  # of schemas that are not strict


def make_plan(
    query: Query,
    bias: PackedBias | None,
    model: ServedModel,
    request_id: str,
    max_prompt_tokens: int | None = None,
) -> RequestPlan:
    """`bias` is the query's `logit_bias`, packed. Tokenizing and compiling a grammar may take seconds."""
    options, conversation = query.options, query.conversation
    _check_lengths(query)
    shared = _shared_settings(options, bias, model)
    prompts = PromptEncoder(options, model, query.prompt_field).encode_all(query.prompts, max_prompt_tokens)
    names = {function.name for function in conversation.callable_functions()} if conversation else set()
    tool_format = None
    if conversation and names:
        tool_format = _tool_format(conversation, model)
        shared = replace(
            shared,
            # The call parser looks for the start marker in the text, so it must not be skipped.
            skip_special_tokens=options.skip_special_tokens
            and not is_special(tool_format.start, model.vocabulary),
        )
    grammar, unenforced = lenient_grammar(query, lambda each: _grammar(each, tool_format, model))
    shared = replace(shared, grammar=grammar)

    requests: list[Request] = []
    for prompt in prompts:
        request = _for_prompt(shared, prompt, query, model)
        for seed in choice_seeds(options.seed, options.n):
            requests.append(replace(request, id=f"{request_id}-{len(requests)}", seed=seed))
    return RequestPlan(request_id, query, requests, tool_format, names, unenforced)


def _grammar(query: Query, tool_format: ToolFormat | None, model: ServedModel) -> str | None:
    if query.conversation and tool_format:
        return tool_grammar(query.options, query.conversation, tool_format, model.vocabulary)
    return format_grammar(query.options)


def _check_lengths(query: Query) -> None:
    options = query.options
    if options.max_tokens == 0 and not query.allows_empty_reply:
        raise RequestError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
    if options.max_tokens is not None and (options.min_tokens or 0) > options.max_tokens:
        message = f"min_tokens is {options.min_tokens}, above max_tokens of {options.max_tokens}."
        raise RequestError(message, "min_tokens")
    if options.completion_token_ids and len(query.prompts) * options.n > 1:
        message = "completion_token_ids needs one prompt and n = 1. Continue a choice with its own seed."
        raise RequestError(message, "completion_token_ids")


def _shared_settings(options: RequestOptions, bias: PackedBias | None, model: ServedModel) -> Request:
    """A template request, with the fields that all of the query's prompts share."""
    settings = model.settings
    model.check_ids(options.stop_token_ids, "stop_token_ids")
    model.check_ids(options.completion_token_ids, "completion_token_ids")
    return Request(
        id="",
        prompt=(),
        seed=0,
        max_tokens=0,
        reply=tuple(options.completion_token_ids),
        sampling=model.sampling(options),
        bias=model.biases.combine(
            bias,
            preset=options.logit_bias_preset,
            ban_scripts=options.ban_scripts,
            allowed_token_ids=options.allowed_token_ids,
        ),
        stop=_strings(options.stop, "stop", settings.max_stop_strings, settings) + model.generation.stop,
        stop_token_ids=tuple(sorted(set(options.stop_token_ids))),
        ignore_eos=options.ignore_eos,
        skip_special_tokens=options.skip_special_tokens,
        bad_words=_strings(options.bad_words, "bad_words", settings.max_bad_words, settings),
        logprobs=options.logprobs,
        prompt_logprobs=options.prompt_logprobs,
        cache_salt=options.cache_salt,
    )


def _strings(given: str | list[str], name: str, limit: int, settings: Settings) -> tuple[str, ...]:
    strings = [given] if isinstance(given, str) else given
    if len(strings) > limit:
        raise RequestError(f"{name} has {len(strings)} entries; the limit is {limit}.", name)
    for index, string in enumerate(strings):
        if (size := len(string.encode())) > settings.max_string_bytes:
            raise RequestError(
                f"{name}[{index}] has {size} bytes; the limit is {settings.max_string_bytes}.", name
            )
    return tuple(filter(None, strings))


def _tool_format(conversation: Conversation, model: ServedModel) -> ToolFormat:
    template = model.template
    if conversation.must_call:
        return template.tool_format or HERMES  # the grammar enforces it, so any format will do
    if template.has_tools and template.tool_format:
        return template.tool_format
    reason = (
        "its format is unknown (see tool_format)" if template.has_tools else "its chat template has no tools"
    )
    message = (
        f'tool_choice "auto" does not work on this model, since {reason}. Use "required" or name a function.'
    )
    raise RequestError(message, "tool_choice")


def _for_prompt(shared: Request, prompt: tuple[int, ...], query: Query, model: ServedModel) -> Request:
    options, room = query.options, model.context_length - len(prompt)
    most = model.generation.max_tokens(len(prompt)) if options.max_tokens is None else options.max_tokens
    least = model.generation.min_tokens(len(prompt)) if options.min_tokens is None else options.min_tokens
    max_tokens = room if most is None else min(most, room)
    return replace(
        shared,
        prompt=prompt,
        max_tokens=max_tokens,
        min_tokens=min(least, max_tokens),
        reasoning=_reasoning(prompt, max_tokens, query, model),
    )


def _reasoning(
    prompt: tuple[int, ...], max_tokens: int, query: Query, model: ServedModel
) -> Reasoning | None:
    conversation, asked = query.conversation, query.options.reasoning_max_tokens
    effort = conversation.reasoning_effort if conversation else None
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
        budget = max(int(share * max_tokens), 1) if conversation and share < 1 else None
    reasoning = model.markers.reasoning(prompt, budget)
    # A text completion reasons only on request or if its prompt opens it. Else text could escape a grammar.
    return reasoning if conversation or asked is not None or reasoning.opened else None
