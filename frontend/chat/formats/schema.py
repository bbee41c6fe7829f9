"""The parts of a tool's JSON schema, for formats that do not write their arguments in JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from sameseed.frontend.body.wire import Json

KINDS = ("string", "number", "boolean", "null", "array", "object")
_KINDS_OF_VALUES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions")
_ANYTHING: Json = {}


@dataclass(frozen=True)
class Schema:
    """A schema, or a part of one. Nobody has checked it, so any keyword may hold any value."""

    node: Any
    root: Json  # the schema that references point into
    strict: bool = False

    @classmethod
    def of_arguments(cls, parameters: Json, strict: bool = False) -> "Schema":
        return cls({"type": "object"} | parameters, parameters, strict)

    def part(self, node: Any) -> "Schema":
        return replace(self, node=node if isinstance(node, dict | bool) else _ANYTHING)

    def get(self, keyword: str, kind: type) -> Any:
        """The keyword's value, or an empty value if it is absent or not of this kind."""
        value = self.node.get(keyword)
        return value if isinstance(value, kind) else kind()

    @cached_property
    def variants(self) -> list["Schema"]:
        """The same values as a choice of schemas that each have one `type`, and perhaps a `const`."""
        return [self.part(node) for flat in self._flattened() for node in _by_kind(flat)]

    @cached_property
    def kinds(self) -> frozenset[str]:
        kinds = {variant.node["type"] for variant in self.variants} or set(KINDS)
        return frozenset(kinds | {"integer"} if "number" in kinds else kinds)

    def kinds_of(self, key: str) -> frozenset[str]:
        """The kinds of value that this object's property may have."""
        for variant in self.variants:
            if key in (properties := variant.get("properties", dict)):
                return self.part(properties[key]).kinds
        return self.part(self.get("additionalProperties", dict)).kinds

    def standalone(self) -> Any:
        """This part as a schema of its own."""
        if '"$ref"' not in json.dumps(self.node):
            return self.node
        return rebased(self.node, "#/$defs/root") | {"$defs": {"root": rebased(self.root, "#/$defs/root")}}

    def _flattened(self) -> Iterator[Json]:
        """Follows references and choices. Each part is entered once, since they may form a cycle."""
        waiting: list[tuple[Json, Any]] = [({}, self.node)]
        seen = set()
        while waiting:
            outer, node = waiting.pop()
            if node is False or id(node) in seen:
                continue
            seen.add(id(node))
            merged = _merged(outer, node if isinstance(node, dict) else {})
            keyword, parts = self._inner_parts(merged)
            if keyword is None:
                yield merged
            else:
                del merged[keyword]
                waiting += [(merged, part) for part in reversed(parts)]

    def _inner_parts(self, node: Json) -> tuple[str | None, list[Any]]:
        if isinstance(reference := node.get("$ref"), str) and (target := self._target(reference)) is not None:
            return "$ref", [target]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(parts := node.get(keyword), list) and (keyword != "allOf" or len(parts) == 1):
                return keyword, parts
        return None, []

    def _target(self, reference: str) -> Any:
        first, *steps = unquote(reference).split("/")
        target: Any = self.root if first == "#" else None
        for step in steps:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        return target


def kind_of(value: Any) -> str:
    return _KINDS_OF_VALUES.get(type(value), "null")


def rebased(schema: Any, place: str) -> Any:
    """A schema whose references still hold once it is moved to `place` inside another."""
    if isinstance(schema, list):
        return [rebased(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: rebased(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    if isinstance(schema.get("$id"), str):
        del moved["$id"]  # it would make the references relative to this part again
    return moved


def _merged(outer: Json, inner: Json) -> Json:
    """One schema for both. Where they set a keyword differently, the outer one's goes under `allOf`."""
    inner = {key: value for key, value in inner.items() if key not in _ANNOTATIONS}
    if clashes := {key: outer[key] for key in outer.keys() & inner.keys() if outer[key] != inner[key]}:
        return outer | inner | {"allOf": [clashes, {"allOf": inner.get("allOf", [True])}]}
    return outer | inner


def _by_kind(node: Json) -> list[Json]:
    stated = node.get("type") or (
        "object" if "properties" in node else "array" if "items" in node else [*KINDS]
    )
    kinds = [str(kind) for kind in stated] if isinstance(stated, list) else [str(stated)]
    values = [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(values, list):
        return [node | {"type": kind} for kind in kinds]
    kinds += ["integer"] * ("number" in kinds)
    return [{"type": kind_of(value), "const": value} for value in values if kind_of(value) in kinds]
