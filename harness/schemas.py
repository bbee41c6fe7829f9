"""Assorted JSON schemas."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 12}
SCHEMAS = {
    "any object": {"type": "object"},
    "person": record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "enum": {"enum": ["red", "grün", "蓝", 3, None]},
    "list": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 4},
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "number": record(share={"type": "number", "minimum": -1.5, "maximum": 1.5}),
    "optional": record(a={"type": "null"}, b=SHORT) | {"required": ["b"]},
    "union": {
        "oneOf": [record(kind={"const": "cat"}, lives={"enum": [7, 9]}), record(kind={"const": "dog"})]
    },
    "tuple": {"type": "array", "prefixItems": [SHORT, {"type": "integer"}], "items": False, "minItems": 2},
    "tree": {
        "$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
        "$ref": "#/$defs/node",
    },
}
