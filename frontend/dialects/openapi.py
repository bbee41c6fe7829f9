"""The OpenAPI description, generated from the types that the routes read their bodies into."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sameseed.frontend.body.wire import Json
from sameseed.frontend.dialects.base import Dialect

_REFERENCE = "#/components/schemas/{name}"


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    parts: Sequence[type[Struct]] = ()
    aliases: Mapping[str, str] = {}
    nest: str | None = None

    @classmethod
    def generating(cls, path: str, summary: str, dialect: type[Dialect]) -> "Operation":
        return cls("POST", path, summary, dialect.parts, dialect.aliases, dialect.nest)


def describe(operations: Iterable[Operation]) -> Json:
    operations = list(operations)
    parts = list(dict.fromkeys(part for operation in operations for part in operation.parts))
    schemas = msgspec.json.schema_components(parts, ref_template=_REFERENCE)[1]
    return {
        "openapi": "3.1.0",
        "info": {"title": "sameseed", "version": version("sameseed")},
        "paths": {
            operation.path: {operation.method.lower(): _operation(operation, schemas)}
            for operation in operations
        },
        "components": {"schemas": schemas},
    }


def _operation(operation: Operation, schemas: Json) -> Json:
    described: Json = {"summary": operation.summary, "responses": {"200": {"description": "Success"}}}
    if "{name}" in operation.path:
        described["parameters"] = [
            {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        ]
    if operation.parts:
        body = _body(operation, [schemas[part.__name__] for part in operation.parts])
        described["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return described


def _body(operation: Operation, parts: list[Json]) -> Json:
    """A field goes to the first part that has it, and only the first part is always needed."""
    properties: Json = {}
    for part in parts:
        properties |= {name: schema for name, schema in part["properties"].items() if name not in properties}
    properties |= {alias: properties[name] for alias, name in operation.aliases.items() if name in properties}
    if operation.nest:
        properties[operation.nest] = {"type": "object", "description": "Any of the other fields"}
    return {"type": "object", "properties": properties, "required": parts[0]["required"]}
