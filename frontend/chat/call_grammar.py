"""Grammars that constrain a reply's tool calls to their schemas."""

from typing import Any

from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat.conversation import Conversation, Function
from sameseed.frontend.chat.formats import ToolFormat
from sameseed.frontend.grammar import grammar

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = "TEXT: /(?s:.*)/"


def call_grammar(
    conversation: Conversation, tool_format: ToolFormat, answer: Json | None, vocabulary: Vocabulary
) -> str | None:
    """The grammar, if any, of a reply that may call tools. `answer` is the response format's schema."""
    functions, forced = conversation.callable_functions(), conversation.must_call
    strict = any(function.strict for function in functions)
    if not (forced or strict or answer is not None) and conversation.parallel_tool_calls:
        return None
    several = conversation.parallel_tool_calls and isinstance(conversation.tool_choice, str)
    schema = _calls_schema(functions, tool_format, forced, several)
    if forced:
        start = "start: calls"
    elif answer is None:
        start = _start_with_text(tool_format, vocabulary)
    elif tool_format.start:
        start = f"start: calls | answer\nanswer: {grammar.json_rule(answer)}"
    else:  # a call and an answer both open with a brace, so the lexer needs them in one schema
        schema["$defs"]["answer"] = _rebased(answer, "#/$defs/answer")
        schema["anyOf"].append({"$ref": "#/$defs/answer"})
        start = "start: calls"
    rules = [start, *_call_rules(tool_format, several, vocabulary), f"body: {grammar.json_rule(schema)}"]
    return grammar.from_grammar("\n".join(rules), "tools")


def _call_rules(tool_format: ToolFormat, several: bool, vocabulary: Vocabulary) -> list[str]:
    """The Lark rules `calls`, for all of a reply's calls, and `rest`, for what follows the first marker."""
    if not tool_format.start:
        return ["calls: body"]
    start = grammar.literal(tool_format.start, vocabulary)
    if tool_format.several == "array":
        return [f"calls: {start} rest", 'rest: " "? body']
    more = r' ("\n" calls)?' if several else ""
    return [
        f"calls: {start} rest",
        rf'rest: "\n" body "\n" {grammar.literal(tool_format.end, vocabulary)}{more}',
    ]


def _start_with_text(tool_format: ToolFormat, vocabulary: Vocabulary) -> str:
    if not tool_format.start:
        return "start: calls | PROSE?\nPROSE: /\\s*[^{\\s](?s:.*)/"  # a brace opens a call
    if is_special(tool_format.start, vocabulary):
        return f"start: TEXT calls?\n{_ANY_TEXT}"
    marker = grammar.literal(tool_format.start, vocabulary)
    return f"start: TEXT | opening rest\nopening[lazy]: TEXT {marker}\n{_ANY_TEXT}"


def is_special(marker: str, vocabulary: Vocabulary) -> bool:
    spelled = marker.encode()
    return any(vocabulary.pieces[token] == spelled for token in vocabulary.special)


def _calls_schema(functions: list[Function], tool_format: ToolFormat, forced: bool, several: bool) -> Json:
    definitions, calls = {}, []
    for index, function in enumerate(functions):
        place = f"#/$defs/{index}"
        arguments = (function.parameters or _NO_ARGUMENTS) if forced or function.strict else {}
        definitions[str(index)] = {"type": "object"} | _rebased(arguments, place)
        properties = {"name": {"const": function.name}, tool_format.arguments_key: {"$ref": place}}
        calls.append(_NO_ARGUMENTS | {"properties": properties, "required": list(properties)})
    if tool_format.several != "array":
        return {"$defs": definitions, "anyOf": calls}
    count = {"minItems": 1} if several else {"minItems": 1, "maxItems": 1}
    return {"$defs": definitions, "type": "array", "items": {"anyOf": calls}} | count


def _rebased(schema: Any, place: str) -> Any:
    """A schema whose references still hold once it is moved to `place` inside another."""
    if isinstance(schema, list):
        return [_rebased(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    if isinstance(schema.get("$id"), str):
        del moved["$id"]  # it would make the references relative to this part again
    return moved
