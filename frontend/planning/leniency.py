"""Serves a schema that is not `strict` even if some of it cannot be enforced."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat.conversation import Conversation, Tool
from sameseed.frontend.grammar.relaxing import Relaxer
from sameseed.frontend.planning.constraint import format_schema
from sameseed.frontend.planning.query import (
    NamedSchema,
    Query,
    RequestOptions,
    ResponseFormat,
    StructuredOutputs,
)


def lenient_grammar(query: Query, grammar_of: Callable[[Query], str | None]) -> tuple[str | None, list[str]]:
    """The query's grammar, and the keywords of its schemas that the grammar does not enforce."""
    try:
        return grammar_of(query), []
    except RequestError as error:
        refusal = error
    answer, tools = _lenient_format(query.options), _lenient_tools(query.conversation)
    if answer or tools:
        relaxer = Relaxer([answer, *tools.values()])
        for keep_one_of in (True, False):
            relax = partial(relaxer.relax, keep_one_of=keep_one_of)
            try:
                relaxed = _with_tools(query, {name: relax(schema) for name, schema in tools.items()})
                relaxed = _with_format(relaxed, relax(answer)) if answer else relaxed
                return grammar_of(relaxed), sorted(relaxer.dropped)
            except RequestError as error:
                refusal = error
            except RecursionError:  # a schema that was sent as a string can have any depth
                break
    raise refusal


def _lenient_format(options: RequestOptions) -> Json | None:
    named = options.response_format and options.response_format.json_schema
    return None if named and named.strict else format_schema(options)


def _lenient_tools(conversation: Conversation | None) -> dict[str, Json]:
    """The schemas of tools that are not strict, which are in the grammar only if the reply must call."""
    functions = conversation.callable_functions() if conversation and conversation.must_call else []
    return {each.name: each.parameters for each in functions if each.parameters and not each.strict}


def _with_format(query: Query, schema: Json) -> Query:
    if query.options.structured_outputs:
        options = replace(query.options, structured_outputs=StructuredOutputs(json=schema))
    else:
        options = replace(query.options, response_format=ResponseFormat("json_schema", NamedSchema(schema)))
    return replace(query, options=options)


def _with_tools(query: Query, schemas: dict[str, Json]) -> Query:
    if (conversation := query.conversation) is None:
        return query
    functions = [tool.function for tool in conversation.tools]
    tools = [Tool(replace(each, parameters=schemas.get(each.name, each.parameters))) for each in functions]
    return replace(query, prompts=[replace(conversation, tools=tools)])
