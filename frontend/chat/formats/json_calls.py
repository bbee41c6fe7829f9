"""Formats in which a whole call is one JSON object, with its name and its arguments."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw, Struct

from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat.formats.base import Call, Schemas, ToolFormat
from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.chat.formats.schema import rebased
from sameseed.frontend.chat.formats.source import Malformed, Source
from sameseed.frontend.grammar import grammar


class _WrittenCall(Struct):
    name: str
    arguments: Raw = Raw()
    parameters: Raw = Raw()

    def arguments_text(self) -> str:
        """Some models write the arguments inside a string."""
        text = bytes(self.arguments or self.parameters).decode()
        if text.startswith('"'):
            text = msgspec.json.decode(text)
        if text in ("", "null"):
            return "{}"
        msgspec.json.decode(text, type=dict[str, Raw])
        return text


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ToolFormat):
    end: str = ""  # with it, the object has a line of its own
    arguments_key: str = "arguments"
    as_list: bool = False  # one marker is followed by a list of all the calls
    optional_tag: str = ""  # a special token that may open the calls

    @property
    def markup(self) -> str:
        return self.marker + self.end

    @property
    def last_tag(self) -> str:
        return self.end

    def read(self, source: Source, schemas: Schemas) -> list[Call]:
        source.accept(self.optional_tag)
        source.expect(self.marker)
        if not self.marker:
            _check_opening(Source(source.text, source.position), schemas)
        try:
            decoded: Any = msgspec.json.decode(source.json(), type=_WrittenCall | list[_WrittenCall])
            written = decoded if isinstance(decoded, list) else [decoded]
            calls = [Call(call.name, call.arguments_text()) for call in written]
        except (msgspec.DecodeError, RecursionError):
            raise Malformed from None
        if not (written and all(self._is_call(call, schemas) for call in written)):
            raise Malformed
        source.close(self.end)
        return calls

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [{"name": name, self.arguments_key: arguments} for name, arguments in calls]
        line = "\n" if self.end else ""
        return self.between.join(
            self.marker + line + json.dumps(value, ensure_ascii=False) + line + self.end
            for value in ([objects] if self.as_list else objects)
        )

    def rules(self, lark: Lark, schemas: Schemas, several: bool) -> tuple[str, str]:
        body = lark.rule(grammar.json_rule(self.schema(schemas, several)))
        if not self.marker:
            return self.tag_rule(lark), body
        marker = lark.markup(self.marker)
        if self.as_list:
            return marker, f'" "? {body}'
        rest = rf'"\n" {body} "\n" {lark.markup(self.end)}'
        return marker, rest + f" ({lark.markup(self.between)} {marker} {rest})*" * several

    def tag_rule(self, lark: Lark) -> str:
        return (
            f"{lark.markup(self.optional_tag)}?" if lark.vocabulary.has_special(self.optional_tag) else '""'
        )

    def schema(self, schemas: Schemas, several: bool) -> Json:
        definitions, calls = {}, []
        for index, (name, schema) in enumerate(schemas.items()):
            place = f"#/$defs/{index}"
            definitions[str(index)] = rebased(schema.node, place)
            properties = {"name": {"const": name}, self.arguments_key: {"$ref": place}}
            closed = {"additionalProperties": False, "required": list(properties)}
            calls.append({"type": "object", "properties": properties} | closed)
        if not self.as_list:
            return {"$defs": definitions, "anyOf": calls}
        count = {"minItems": 1} if several else {"minItems": 1, "maxItems": 1}
        return {"$defs": definitions, "type": "array", "items": {"anyOf": calls}} | count

    def _is_call(self, call: _WrittenCall, schemas: Schemas) -> bool:
        # With no marker, an object that has only a name may be an ordinary JSON answer.
        return call.name in schemas and bool(self.marker or call.arguments or call.parameters)


def _check_opening(source: Source, schemas: Schemas) -> None:
    """Tells an ordinary JSON answer from a call early, so that it is not held back."""
    source.expect("{")
    if not source.accept('"type": "function"'):
        source.expect('"name": "')
        source.name(schemas)
        source.expect('"')
