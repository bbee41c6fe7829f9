"""Grammars that constrain a reply's tool calls to their schemas."""

import json

from sameseed.core.errors import RequestError
from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat.conversation import Conversation, Function
from sameseed.frontend.chat.formats import ToolFormat
from sameseed.frontend.chat.formats.json_calls import JsonCalls
from sameseed.frontend.chat.formats.lark import ANY_TEXT, Lark
from sameseed.frontend.chat.formats.schema import Schema, rebased
from sameseed.frontend.grammar import grammar

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def call_grammar(
    conversation: Conversation, tool_format: ToolFormat, answer: Json | None, lark: Lark
) -> str | None:
    """The grammar, if any, of a reply that may call tools. `answer` is the response format's schema."""
    functions, forced = conversation.callable_functions(), conversation.must_call
    strict = any(function.strict for function in functions)
    # A model that writes a header could choose one that is neither a call's nor an answer's.
    is_free = not (forced or strict or answer is not None or tool_format.answer_header)
    if is_free and conversation.parallel_tool_calls:
        return None
    several = (
        tool_format.parallel
        and conversation.parallel_tool_calls
        and isinstance(conversation.tool_choice, str)
    )
    schemas = {function.name: _enforced(function, forced) for function in functions}
    if answer is not None and not forced and isinstance(tool_format, JsonCalls) and not tool_format.marker:
        # A call and an answer both open with a brace, so the lexer needs them in one schema.
        either = tool_format.schema(schemas, several)
        either["$defs"]["answer"] = rebased(answer, "#/$defs/answer")
        either["anyOf"].append({"$ref": "#/$defs/answer"})
        return lark.compile(f"{tool_format.tag_rule(lark)} {lark.rule(grammar.json_rule(either))}")
    try:
        opening, rest = tool_format.rules(lark, schemas, several)
    except RecursionError:
        raise RequestError("tools cannot be used: their references are nested too deeply.", "tools") from None
    if forced:
        return lark.compile(f"{opening} {rest}")
    if answer is not None or tool_format.answer_header:
        header = "" if conversation.continue_final_message else tool_format.answer_header
        text = ANY_TEXT if answer is None else lark.rule(grammar.json_rule(answer))
        return lark.compile(f"{opening} {rest} | {lark.markup(header)} {text}")
    return lark.compile(_after_any_text(tool_format, opening, rest, lark))


def _enforced(function: Function, forced: bool) -> Schema:
    parameters = (function.parameters or _NO_ARGUMENTS) if forced or function.strict else {}
    return Schema.of_arguments(parameters, bool(function.strict))


def _after_any_text(tool_format: ToolFormat, opening: str, rest: str, lark: Lark) -> str:
    """Text, in which a marker commits the reply to calls."""
    if not (marker := tool_format.marker):
        sign = tool_format.write([("", {})]).lstrip()[0]  # the bracket that opens a call
        return rf"{opening} {rest} | /\s*[^\x{ord(sign):02x}\s](?s:.*)/?"
    if lark.vocabulary.has_special(marker):
        return f"{ANY_TEXT} | {lark.ending_in(ANY_TEXT, marker)} {rest}"
    return f"{ANY_TEXT} | {lark.rule(f'{ANY_TEXT} {json.dumps(marker)}', '[lazy]')} {rest}"
