"""Validates a query, resolves its defaults, and makes one engine request for each choice of each prompt."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.core.messages import PackedBias, Request
from sameseed.core.seeds import choice_seeds
from sameseed.core.settings import Settings
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.chat.formats import HERMES, ToolFormat
from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.planning.constraint import format_grammar, tool_grammar
from sameseed.frontend.planning.leniency import lenient_grammar
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.prompts import PromptEncoder
from sameseed.frontend.planning.query import Query, RequestOptions
from sameseed.frontend.planning.reasoning import plan_reasoning


@dataclass(frozen=True)
class RequestPlan:
    request_id: str
    query: Query
    requests: list[Request]  # the first prompt's choices, then the second's, and so on
    tool_format: ToolFormat | None = None  # set if the reply may call tools
    tool_schemas: dict[str, Schema] = field(default_factory=dict)  # by the names of the functions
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
    functions = conversation.callable_functions() if conversation else []
    tool_format = _tool_format(conversation, model) if conversation and functions else None
    if tool_format:
        shared = _with_tool_tokens(shared, tool_format, model.vocabulary)
    unenforced: set[str] = set()
    grammar, relaxed = lenient_grammar(query, lambda each: _grammar(each, tool_format, model, unenforced))
    shared = replace(shared, grammar=grammar, adapter=query.adapter)

    requests: list[Request] = []
    for given, prompt in zip(query.prompts, prompts, strict=True):
        request = _for_prompt(shared, prompt, options, model)
        chat = given if isinstance(given, Conversation) else None
        request = replace(request, reasoning=plan_reasoning(request, chat, options, model))
        for seed in choice_seeds(options.seed, options.n):
            requests.append(replace(request, id=f"{request_id}-{len(requests)}", seed=seed))
    schemas = {function.name: Schema.of_arguments(function.parameters or {}) for function in functions}
    return RequestPlan(request_id, query, requests, tool_format, schemas, sorted(unenforced.union(relaxed)))


def _grammar(
    query: Query, tool_format: ToolFormat | None, model: ServedModel, unenforced: set[str]
) -> str | None:
    """Adds to `unenforced` the keywords that the tool format has no way to enforce."""
    if not (query.conversation and tool_format):
        return format_grammar(query.options)
    lark = Lark(model.vocabulary)
    grammar = tool_grammar(query.options, query.conversation, tool_format, lark)
    unenforced |= lark.unenforced
    return grammar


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
    logprobs_mode = options.logprobs_mode or settings.logprobs_mode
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
        processed_logprobs=options.logprobs is not None and logprobs_mode == "processed_logprobs",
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
    traits = model.template.traits
    if conversation.must_call:
        return traits.tool_format or HERMES  # the grammar enforces it, so any format will do
    if traits.tool_format:
        return traits.tool_format
    reason = "writes calls in no format that we know" if traits.lists_tools else "has no tools"
    message = (
        f'tool_choice "auto" does not work on this model, since its chat template {reason}. '
        'Use "required", name a function, or give the server a tool_format.'
    )
    raise RequestError(message, "tool_choice")


def _with_tool_tokens(shared: Request, tool_format: ToolFormat, vocabulary: Vocabulary) -> Request:
    """Calls are found in the text, so the special tokens in their markup must not be skipped."""
    skips = shared.skip_special_tokens and not vocabulary.has_special(tool_format.markup)
    names = () if shared.ignore_eos else tool_format.end_tokens
    ends = {vocabulary.spell(name.encode())[0] for name in names if vocabulary.has_special(name)}
    stops = tuple(sorted({*shared.stop_token_ids, *(ends - vocabulary.end_tokens)}))
    return replace(shared, skip_special_tokens=skips, stop_token_ids=stops)


def _for_prompt(
    shared: Request, prompt: tuple[int, ...], options: RequestOptions, model: ServedModel
) -> Request:
    room = model.context_length - len(prompt)
    most = model.generation.max_tokens(len(prompt)) if options.max_tokens is None else options.max_tokens
    least = model.generation.min_tokens(len(prompt)) if options.min_tokens is None else options.min_tokens
    max_tokens = room if most is None else min(most, room)
    return replace(shared, prompt=prompt, max_tokens=max_tokens, min_tokens=min(least, max_tokens))
