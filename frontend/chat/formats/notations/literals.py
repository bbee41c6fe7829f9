"""Arguments as literals of a language other than JSON: Python's keywords, and Gemma's objects."""

import json
import re
from functools import partial
from typing import Any

from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.chat.formats.notations.base import Notation, dump, dump_members
from sameseed.frontend.chat.formats.notations.values import BARE_KEY, GEMMA_QUOTE, read_members, retyped
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.chat.formats.source import Source

_ANY_KEY = r"/[\w.-]{1,64}/"
_CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}


class PythonKeywords(Notation):
    """`(city="Paris", metric=True)`. Its grammar has values in JSON, but for the constants."""

    def read(self, source: Source, schema: Schema) -> str:
        source.expect("(")
        return _typed(read_members(source, "=", ")"), schema)

    def write(self, arguments: dict[str, Any]) -> str:
        return (
            "(" + ", ".join(f"{_python_key(key)}={_python(value)}" for key, value in arguments.items()) + ")"
        )

    def rule(self, lark: Lark, schema: Schema) -> str:
        def member(key: str | None, value: Schema) -> str:
            name = f'{_ANY_KEY} "="' if key is None else json.dumps(f"{_python_key(key)}=")
            constants = [text for variant in value.variants for text in python_constants(variant)]
            return f"{name} {lark.choice([lark.json(value), *map(json.dumps, constants)])}"

        return f'"(" {lark.choice(lark.members(each, member, ", ") for each in schema.variants)} ")"'


class GemmaObject(Notation):
    """`{city:<|"|>Paris<|"|>,metric:true}`, with sorted keys, no spaces, and no escapes in strings."""

    markup = GEMMA_QUOTE

    def read(self, source: Source, schema: Schema) -> str:
        source.expect("{")
        return _typed(read_members(source, ":", "}"), schema)

    def write(self, arguments: dict[str, Any]) -> str:
        return _gemma(arguments)

    def rule(self, lark: Lark, schema: Schema) -> str:
        return lark.recursive(
            (id(schema.node), schema.strict),
            lambda: lark.choice(self._variant_rule(lark, variant) for variant in schema.variants),
        )

    def _variant_rule(self, lark: Lark, schema: Schema) -> str:
        match schema.node:
            case {"const": value}:
                return _gemma_rule(lark, _gemma(value))
            case {"type": "string"}:
                return f"{lark.markup(GEMMA_QUOTE)} {lark.raw_string(schema, GEMMA_QUOTE)}"
            case {"type": "object"}:
                return f'"{{" {lark.members(schema, partial(self._member_rule, lark), ",", _sorted)} "}}"'
            case {"type": "array"}:
                return f'"[" {self._items_rule(lark, schema)} "]"'
            case {"type": "boolean"}:
                return '("true" | "false")'
            case {"type": "null"}:
                return '"null"'
        return lark.json(schema)

    def _member_rule(self, lark: Lark, key: str | None, value: Schema) -> str:
        name = f'{_ANY_KEY} ":"' if key is None else _gemma_rule(lark, f"{_gemma_key(key)}:")
        return f"{name} {self.rule(lark, value)}"

    def _items_rule(self, lark: Lark, schema: Schema) -> str:
        lark.check_keywords(schema)
        items, least = schema.part(schema.node.get("items")), schema.get("minItems", int)
        most = schema.node.get("maxItems")
        if most == 0 or not items.variants:
            return '""'
        item, limit = self.rule(lark, items), most - 1 if isinstance(most, int) else ""
        more = f'("," {item}){{{max(least - 1, 0)},{limit}}}' if limit != 0 else ""
        return f"({item} {more}){'' if least else '?'}"


def python_constants(variant: Schema) -> list[str]:
    """Those of True, False and None that fit."""
    values = _CONSTANTS.get(variant.node["type"], [])
    return [repr(value) for value in values if variant.node.get("const", value) is value]


def _typed(members: dict[str, str], schema: Schema) -> str:
    return dump_members({key: retyped(value, schema.kinds_of(key)) for key, value in members.items()})


def _python(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else dump(value)


def _python_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else dump(key)


def _gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_gemma_key(key)}:{_gemma(value[key])}" for key in _sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else dump(value)


def _gemma_key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else _gemma(key)


def _gemma_rule(lark: Lark, written: str) -> str:
    """Only the quotes are markup. The text between them is the request's."""
    return f" {lark.markup(GEMMA_QUOTE)} ".join(map(json.dumps, written.split(GEMMA_QUOTE)))


def _sorted(keys: Any) -> list[str]:
    return sorted(keys, key=str.lower)  # as Jinja's dictsort does
