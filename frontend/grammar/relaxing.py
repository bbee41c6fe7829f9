"""Takes out of JSON schemas the keywords that llguidance cannot enforce.

Its own lenient mode still refuses much that pydantic and zod write, such as a pattern with a lookahead. So we
ask it about each keyword alone, and keep no list of what it supports.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sameseed.frontend.body.wire import Json
from sameseed.frontend.grammar.trial import trials

# A schema without one of these only allows more. A fault in any other keyword is an error.
_DROPPABLE = frozenset(
    [
        *("format", "pattern", "minLength", "maxLength"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
        *("propertyNames", "patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas", "not", "if", "then", "else"),
    ]
)
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


class Relaxer:
    """Made for some schemas, then asked to `relax` each. `dropped` collects what is no longer enforced."""

    def __init__(self, schemas: Sequence[Json | None]) -> None:
        probes = {_probe(part, keyword) for part in _parts(schemas) for keyword in part.keys() & _DROPPABLE}
        self._unsupported = set(trials.verdict("unsupported", "\n".join(sorted(probes))).text.split("\n"))
        self.dropped: set[str] = set()

    def relax(self, schema: Any, *, keep_one_of: bool) -> Any:
        """llguidance takes a `oneOf` only if it can prove that no value fits two branches."""
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") == {}:  # zod's `never`, which dropping would turn into anything
            return {"allOf": [False]}
        dropped = {name for name in schema.keys() & _DROPPABLE if _probe(schema, name) in self._unsupported}
        if "patternProperties" in dropped:  # the keys that it allowed would now count as additional
            dropped |= schema.keys() & {"additionalProperties"}
        # `$schema` constrains nothing, and llguidance refuses an unknown draft, and draft 4 with an `id`.
        kept = {name: value for name, value in schema.items() if name not in dropped and name != "$schema"}
        if "oneOf" in kept and not keep_one_of:
            dropped.add("oneOf")
            kept.setdefault("anyOf", kept.pop("oneOf"))
        self.dropped |= dropped
        return _map_children(kept, lambda child: self.relax(child, keep_one_of=keep_one_of))


def _probe(schema: Json, keyword: str) -> str:
    """The JSON of a schema with this keyword, and only the others that decide whether it is supported."""
    context = ("type", "properties", "required") if keyword.endswith("Properties") else ("type",)
    alone = {name: schema[name] for name in (keyword, *context) if name in schema}
    return json.dumps(_map_children(alone, lambda _: True))


def _parts(schemas: Sequence[Any]) -> Iterator[Json]:
    """The schemas, and every schema inside them."""
    waiting = list(schemas)
    while waiting:
        if isinstance(schema := waiting.pop(), dict):
            yield schema
            _map_children(schema, waiting.append)


def _map_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    mapped = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            mapped[keyword] = list(map(change, value)) if isinstance(value, list) else change(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, dict):
            mapped[keyword] = {name: change(child) for name, child in value.items()}
    return mapped
