"""Arguments as a row of tags. A string is written as it is, so only the schema tells 5 from "5"."""

import re
from functools import partial
from typing import Any

from sameseed.frontend.chat.formats.lark import Lark
from sameseed.frontend.chat.formats.notations.base import Notation, dump, dump_members
from sameseed.frontend.chat.formats.notations.literals import python_constants
from sameseed.frontend.chat.formats.notations.values import from_text
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.chat.formats.source import Malformed, Source, loosely

_FLAG = "{is_string}"
_ANY_KEY = r'/[^\n<>"]{1,64}/'


class Tagged(Notation):
    def __init__(self, layout: str, until: str) -> None:
        """`layout` has {key}, perhaps {is_string}, and {value}. `until` follows the last argument."""
        self.markup = layout
        self._before_key, self._before_value, self._after_value = re.split(r"\{key\}|\{value\}", layout)
        # The whitespace that the layout puts round a value. Any more belongs to the value.
        self._left_padding = self._before_value[len(self._before_value.rstrip()) :]
        self._right_padding = self._after_value.removesuffix(self._after_value.lstrip())
        self._key_end = "(?:true|false)".join(map(loosely, self._before_value.split(_FLAG)))
        # A value may quote the closing tag. The real one has another argument or the end after it.
        self._value_end = (
            rf"{loosely(self._after_value)}(?=\s*(?:{loosely(self._before_key)}|{loosely(until)}))"
        )

    def read(self, source: Source, schema: Schema) -> str:
        members = {}
        while source.accept(self._before_key):
            start, key = source.position, source.until(self._key_end)
            if "\n" in key.strip():
                raise Malformed
            kinds = schema.kinds_of(key.strip())
            if "string" in kinds and "true" in source.text[start + len(key) : source.position]:
                kinds = frozenset(["string"])
            text = source.until(self._value_end)
            members[key.strip()] = from_text(
                text.removeprefix(self._left_padding).removesuffix(self._right_padding), kinds
            )
        return dump_members(members)

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(
            self._before_key + key + self._opening(isinstance(value, str)) + _text(value) + self._after_value
            for key, value in arguments.items()
        )

    def rule(self, lark: Lark, schema: Schema) -> str:
        return lark.choice(lark.members(each, partial(self._member_rule, lark)) for each in schema.variants)

    def _member_rule(self, lark: Lark, key: str | None, schema: Schema) -> str:
        options = []
        for variant in schema.variants:
            opening = self._opening(variant.node["type"] == "string")
            if key is None:
                head = f"{lark.markup(self._before_key)} {lark.ending_in(_ANY_KEY, opening)}"
            else:
                head = lark.filled(self._before_key, key, opening)
            options += [f"{head} {value}" for value in self._value_rules(lark, variant)]
        return lark.choice(options)

    def _value_rules(self, lark: Lark, variant: Schema) -> list[str]:
        """Each with its closing tag."""
        texts = python_constants(variant)  # which Qwen's templates write, through Jinja's `string`
        match variant.node:
            case {"const": value}:
                texts.append(_text(value))
            case {"type": "string"}:
                return [lark.raw_string(variant, self._after_value)]
            case {"type": "boolean"}:
                texts += ["true", "false"]
            case {"type": "null"}:
                texts.append("null")
            case _:
                return [f"{lark.json(variant)} {lark.markup(self._after_value)}"]
        return [lark.filled("", text, self._after_value) for text in texts]

    def _opening(self, is_string: bool) -> str:
        return self._before_value.replace(_FLAG, dump(is_string))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)
