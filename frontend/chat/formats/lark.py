"""Builds the grammar of a reply's calls, in llguidance's Lark."""

import json
from collections.abc import Callable, Iterable, Sequence

from sameseed.core.errors import RequestError
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.grammar import grammar

ANY_TEXT = "/(?s:.*)/"
MAX_CHARACTERS = 16 << 20  # each part of a schema carries its references, so they can multiply

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_STRING_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*\.[a-zA-Z]{2,}",
}
# These hold wherever llguidance compiles the JSON itself, but not in the rules that are built here.
_ONLY_IN_JSON = frozenset(
    [
        *("$ref", "allOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas"),
        *("prefixItems", "uniqueItems", "contains", "unevaluatedItems"),
        *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    ]
)


class Lark:
    """Collects rules. Its methods return expressions, and equal rules share one name."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.unenforced: set[str] = set()  # keywords of schemas that are not strict
        self._names: dict[object, str] = {}
        self._lines: list[str] = []
        self._characters = 0

    def compile(self, start: str) -> str:
        return grammar.from_grammar("\n".join([f"start: {start}", *self._lines]), "tools")

    def rule(self, body: str, options: str = "") -> str:
        return self.recursive((body, options), lambda: body, options=options)

    def terminal(self, body: str) -> str:
        return self.recursive((body,), lambda: body, prefix="T")

    def recursive(self, key: object, body: Callable[[], str], prefix: str = "r", options: str = "") -> str:
        """A rule that is built once for each `key`, and so may refer to itself."""
        if key not in self._names:
            self._names[key] = name = f"{prefix}{len(self._names)}"
            line = f"{name}{options}: {body()}"
            self._lines.append(line)
            self._characters += len(line)
            if self._characters > MAX_CHARACTERS:
                raise RequestError("tools cannot be used: their grammar is too large.", "tools")
        return self._names[key]

    def choice(self, options: Iterable[str]) -> str:
        if not (distinct := list(dict.fromkeys(options))):
            raise RequestError("tools cannot be used: no value fits one of their schemas.", "tools")
        return self.rule(" | ".join(distinct))

    def markup(self, text: str) -> str:
        """A format's own text, in which a special token's name stands for that token."""
        parts = self.vocabulary.split_at_special(text)
        return " ".join(grammar.literal(part, self.vocabulary) for part in parts) or '""'

    def filled(self, before: str, text: str, after: str) -> str:
        """A request's text between markup. It is one lexeme, since the lexer never goes back on a match."""
        head, tail = self.vocabulary.split_at_special(before), self.vocabulary.split_at_special(after)
        if head and not self.vocabulary.has_special(head[-1]):
            text = head.pop() + text
        if tail and not self.vocabulary.has_special(tail[0]):
            text += tail.pop(0)
        return " ".join([*map(self.markup, head), json.dumps(text), *map(self.markup, tail)])

    def ending_in(self, pattern: str, closing: str) -> str:
        """Text that fits a terminal's `pattern`, and then markup, as one lexeme up to a special token."""
        tail = self.vocabulary.split_at_special(closing)
        text = "" if self.vocabulary.has_special(tail[0]) else tail.pop(0)
        return " ".join([self.terminal(f"({pattern}) {json.dumps(text)}"), *map(self.markup, tail)])

    def json(self, schema: Schema) -> str:
        node = schema.standalone()
        if isinstance(node, dict) and node.get("type") in ("integer", "number"):
            node = node | {"x-guidance": {"whitespace_flexible": False}}  # or it eats the markup's whitespace
        return self.rule(grammar.json_rule(node))

    def raw_string(self, schema: Schema, closing: str) -> str:
        """A string without quotes or escapes, and the markup that closes it, which it cannot contain."""
        from llguidance import regex_to_lark

        self.check_keywords(schema)
        least, most = schema.get("minLength", int), schema.node.get("maxLength", "")
        patterns = [f"(?s:.{{{least},{most if isinstance(most, int) else ''}}})"]
        if pattern := schema.get("pattern", str):
            before, after = (
                "" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", _ends(pattern))
            )
            inner = pattern.removeprefix("^")[: -1 if _ends(pattern) else None]
            patterns.append(before + regex_to_lark(f"({inner})", "dw") + after)
        if (name := schema.get("format", str)) in _STRING_FORMATS:
            patterns.append(_STRING_FORMATS[name])
        elif name:
            self._cannot_enforce(schema, "format")
        terms = [
            *(f"/{each}/" for each in patterns),
            f"~({ANY_TEXT} {json.dumps(closing.strip())} {ANY_TEXT})",
        ]
        return self.ending_in(" & ".join(terms), closing)

    def members(
        self,
        schema: Schema,
        member: Callable[[str | None, Schema], str],
        between: str = "",
        order: Callable[[Sequence[str]], Sequence[str]] = list,
    ) -> str:
        """An object's properties, in `order`. `member` gives the rule of one, or for None of any key."""
        self.check_keywords(schema)
        properties, others = schema.get("properties", dict), schema.node.get("additionalProperties", True)
        required = dict.fromkeys(map(str, schema.get("required", list)))
        schemas = {key: schema.part(properties.get(key, others)) for key in properties | required}
        keys = order([key for key in schemas if key in required or schemas[key].variants])
        comma = self.markup(between)
        if not keys:
            any_key = None if others is False else member(None, schema.part(others))
            return self.rule(f"({any_key} ({comma} {any_key})*)?") if any_key else '""'
        # Built from the last key to the first: the keys from here on, if none has been written, or some has.
        first = later = '""'
        for key in reversed(keys):
            written, optional = member(key, schemas[key]), key not in required
            first = self.rule(f"{written} {later}" + f" | {first}" * optional)
            later = self.rule(f"({comma} {written}){'?' * optional} {later}")
        return first

    def check_keywords(self, schema: Schema) -> None:
        for keyword in sorted(_ONLY_IN_JSON.intersection(schema.node)):
            self._cannot_enforce(schema, keyword)

    def _cannot_enforce(self, schema: Schema, keyword: str) -> None:
        if schema.strict:
            message = (
                f"tools cannot be used: this model's tool format cannot enforce a strict {keyword} here."
            )
            raise RequestError(message, "tools")
        self.unenforced.add(keyword)


def _ends(pattern: str) -> bool:
    """Whether a pattern is anchored at its end."""
    body = pattern.removesuffix("$")
    return body != pattern and (len(body) - len(body.rstrip("\\"))) % 2 == 0
