"""Chooses the grammar for structured output, from a query's response format and tools."""

from typing import Any

import msgspec

from sameseed.core.errors import RequestError
from sameseed.frontend.body.wire import Json, check_inner_json
from sameseed.frontend.chat.call_grammar import call_grammar
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.chat.formats import ToolFormat
from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.grammar import grammar
from sameseed.frontend.planning.query import RequestOptions, ResponseFormat, StructuredOutputs

_ANY_OBJECT = {"type": "object"}


def format_grammar(options: RequestOptions) -> str | None:
    """The grammar of a reply that calls no tools."""
    kind, value, field = _wanted(options)
    match kind:
        case "json":
            return grammar.from_json_schema(value, field)
        case "regex":
            return grammar.from_regex(value, field)
        case "choice":
            return grammar.from_choice(value, field)
        case "grammar":
            return grammar.from_grammar(value, field)
    return None


def tool_grammar(
    options: RequestOptions, conversation: Conversation, tool_format: ToolFormat, lark: Lark
) -> str | None:
    """The grammar of a reply that either calls tools or fits the response format."""
    kind, value, field = _wanted(options)
    if kind not in (None, "json"):
        raise RequestError(f"With tools, {field} must be a JSON format.", field)
    format_grammar(options)  # checked alone first, so that its errors do not name `tools`
    return call_grammar(conversation, tool_format, value, lark)


def format_schema(options: RequestOptions) -> Json | None:
    """The JSON schema that the reply must fit, if it has one."""
    kind, value, _ = _wanted(options)
    return value if kind == "json" else None


def _wanted(options: RequestOptions) -> tuple[str | None, Any, str]:
    """The kind of constraint, its value, and the field that asked for it."""
    schema = _schema_of(options.response_format)
    if options.structured_outputs is None:
        return (None if schema is None else "json"), schema, "response_format"
    if schema is not None:
        raise RequestError("Give response_format or structured_outputs, not both.", "structured_outputs")
    return *_only_constraint(options.structured_outputs), "structured_outputs"


def _schema_of(wanted: ResponseFormat | None) -> Json | None:
    if wanted is None:
        return None
    schema = wanted.json_schema.schema if wanted.json_schema else None
    if (wanted.type == "json_schema") != (schema is not None):
        message = "response_format needs json_schema.schema if its type is json_schema, and only then."
        raise RequestError(message, "response_format")
    return _ANY_OBJECT if wanted.type == "json_object" else schema


def _only_constraint(outputs: StructuredOutputs) -> tuple[str, Any]:
    given = [
        (kind, value) for kind, value in msgspec.structs.asdict(outputs).items() if value not in (None, False)
    ]
    if len(given) != 1:
        message = "structured_outputs needs exactly one of json, json_object, regex, choice and grammar."
        raise RequestError(message, "structured_outputs")
    kind, value = given[0]
    if kind == "json_object":
        return "json", _ANY_OBJECT
    if kind == "json" and isinstance(value, str):
        check_inner_json([value], "structured_outputs")
        try:
            return kind, msgspec.json.decode(value, type=Json)
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(
                f"structured_outputs has a schema that is not a JSON object: {error}", "structured_outputs"
            ) from None
    return kind, value
