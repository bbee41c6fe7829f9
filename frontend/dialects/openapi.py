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
    body_types: Sequence[type[Struct]] = ()
    aliases: Mapping[str, str] = {}
    nested_field: str | None = None

    @classmethod
    def generating(cls, path: str, summary: str, dialect: type[Dialect]) -> "Operation":
        return cls("POST", path, summary, dialect.body_types, dialect.aliases, dialect.nested_field)


def describe(operations: Iterable[Operation]) -> Json:
    operations = list(operations)
    body_types = list(dict.fromkeys(each for operation in operations for each in operation.body_types))
    schemas = msgspec.json.schema_components(body_types, ref_template=_REFERENCE)[1]
    paths: dict[str, Json] = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _operation(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "sameseed", "version": version("sameseed")},
        "paths": paths,
        "components": {"schemas": schemas},
    }


def _operation(operation: Operation, schemas: Json) -> Json:
    described: Json = {"summary": operation.summary, "responses": {"200": {"description": "Success"}}}
    if "{name}" in operation.path:
        described["parameters"] = [
            {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        ]
    if operation.body_types:
        body = _body(operation, [schemas[body_type.__name__] for body_type in operation.body_types])
        described["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return described


def _body(operation: Operation, parts: list[Json]) -> Json:
    """Merge the body types' schemas. The first to declare a field wins, and only the first requires any."""
    properties: Json = {}
    for part in parts:
        properties |= {name: schema for name, schema in part["properties"].items() if name not in properties}
    properties |= {alias: properties[name] for alias, name in operation.aliases.items() if name in properties}
    if operation.nested_field:
        properties[operation.nested_field] = {"type": "object", "description": "Any of the other fields"}
    return {"type": "object", "properties": properties, "required": parts[0]["required"]}
