"""The OpenAPI description, generated from the types that the routes read their bodies into."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sameseed.protocol.wire import Json

_REFERENCE = "#/components/schemas/{name}"


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    parts: Sequence[type[Struct]] = ()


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
        body = _body([schemas[part.__name__] for part in operation.parts])
        described["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    return described


def _body(parts: list[Json]) -> Json:
    """A field goes to the first part that has it, and only the first part is always needed."""
    properties: Json = {}
    for part in parts:
        properties |= {name: schema for name, schema in part["properties"].items() if name not in properties}
    return {"type": "object", "properties": properties, "required": parts[0]["required"]}
