"""Request bodies with one very large field, made from the server's own description of its fields."""

import json
from dataclasses import dataclass

TEXTS = [
    "The cat sat. ",
    "a",
    "1",
    " ",
    "\n",
    "😀",
    "\x01",
    "\\",
    "[],",
    "(a|",
    "a?",
    "<|im_end|>",
    "<tool_call>",
]
GRAMMARS = ['start: A\nA: "a"{}', 'root ::= "a"{}']
COUNTS = [1, 64, 1024, 4096]  # at the limits of the fields that have one

BASES = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/responses": {"input": "Hello"},
    "/generate": {"text": "Hello"},
    "/v2/models/{name}/generate": {"text_input": "Hello"},
    "/v2/models/{name}/generate_stream": {"text_input": "Hello"},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
    "/v1/watermark/detect": {"text": "Hello"},
}
# The base's field that must go if one of these is given.
REPLACES = {"input_ids": "text", "token_ids": "text", "messages": "prompt"}
# Each makes a large field cost more. One is added only where the route has all its fields.
MULTIPLIERS = [
    {"n": 128},
    {"n": 128, "prompt": ["Hello"] * 8},
    {"n": 128, "text": ["Hello"] * 8},
    {"n": 128, "echo": True, "continue_final_message": True},
    {"n": 32, "echo": True, "prompt_logprobs": 20, "return_token_ids": True},
    {"return_logprob": True, "top_logprobs_num": 20, "logprob_start_len": 0, "n": 32},
    {"truncate_prompt_tokens": -1},
    {"truncate_prompt_tokens": 2**31 - 1},
    {"stream": True},
    {"return_token_strs": True},
]


@dataclass
class Case:
    path: str
    field: str
    body: bytes


def fields_of(description):
    """Every (path, field) that has a size: a string, an array, an object, or an integer that counts."""
    return [
        (path, name)
        for path in BASES
        for name, schema in _properties(description, path).items()
        if not name.startswith("sampling_param_") and _has_size(schema)  # Triton's second spellings
    ]


def make_case(description, path, field, size, rng):
    """A body in which `field` has about `size` bytes."""
    properties = _properties(description, path)
    body = BASES[path] | ({"max_tokens": 2} if "max_tokens" in properties else {})
    for extra in rng.sample(MULTIPLIERS, 3):
        body |= extra if extra.keys() <= properties.keys() else {}
    body.pop(REPLACES.get(field), None)
    if field in ("tools", "tool_choice"):
        body["tool_choice"] = rng.choice(["auto", "required"])
    grower = Grower(description["components"]["schemas"], rng)
    while True:
        value = grower.bias(size) if field == "logit_bias" else grower.grow(properties[field], size, field)
        if (
            len(data := json.dumps(body | {field: value}, ensure_ascii=False, separators=",:").encode())
            <= size
        ):
            return Case(path, field, data)
        # JSON's punctuation and escapes made it too large, and the server would not even read it.
        grower.shrink *= 0.9 * size / len(data)


def _properties(description, path):
    return description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"][
        "properties"
    ]


def _has_size(schema):
    if "anyOf" in schema:
        return any(map(_has_size, schema["anyOf"]))
    return "enum" not in schema and schema.get("type") not in ("null", "boolean", "number")


class Grower:
    """Makes a value that fits a JSON schema, with nearly all of its size in one randomly chosen part."""

    def __init__(self, definitions, rng):
        self._definitions, self._rng = definitions, rng
        self.shrink = 1.0

    def grow(self, schema, size, name):
        rng = self._rng
        match schema:
            case {"$ref": reference}:
                return self.grow(self._definitions[reference.rpartition("/")[2]], size, name)
            case {"anyOf": kinds}:
                return self.grow(rng.choice(list(filter(_has_size, kinds)) or kinds), size, name)
            case {"enum": values}:
                return rng.choice(values)
            case {"type": "integer"}:
                return schema.get("maximum") or rng.choice([5, 300, 2**31 - 1] if size > 64 else [5, 300])
            case {"type": "string"}:
                return self._text(min(self._scaled(size), schema.get("maxLength", size)), name)
            case {"type": "array"}:
                return self._array(schema, size, name)
            case {"properties": properties}:
                large = rng.choice([key for key in properties if _has_size(properties[key])] or [*properties])
                small = {key: self.grow(properties[key], 4, key) for key in schema["required"]}
                return small | {large: self.grow(properties[large], size, large)}
            case {"type": "object"}:
                return self._json_schema(self._scaled(size))
        return True

    def bias(self, size):
        count = self._rng.choice([300, self._scaled(size) // 12])
        entry = self._rng.choice([lambda token: [token, 1], lambda _: [[[[[]]]]], lambda _: {}])
        return self._rng.choice([dict.fromkeys(range(count), -1), [entry(token) for token in range(count)]])

    def _scaled(self, size):
        return max(int(size * self.shrink), 1)

    def _text(self, size, name):
        if name == "type":
            return "text"
        if name in ("grammar", "ebnf", "guided_decoding_guide"):
            return self._rng.choice(GRAMMARS).format(self._rng.choice([' "a"', ' | "b"', "?"]) * (size // 8))
        if name in ("json", "json_schema", "arguments") and size > 64:
            return json.dumps(self._json_schema(size // 2))
        unit = self._rng.choice(TEXTS)
        return unit * (size // len(unit.encode())) or "a"

    def _array(self, schema, size, name):
        most = min(schema.get("maxItems", size), max(self._scaled(size) // 4, 1))
        count = min(self._rng.choice([*COUNTS, most // 16 or 1, most, most]), most)
        item = self.grow(schema["items"], min(size // count, self._rng.choice([1000, size])), name)
        count = min(count, size // len(json.dumps(item, ensure_ascii=False)) or 1)
        if isinstance(item, int):
            return [3 + index % item for index in range(count)] if item < 1000 else [300] * count
        return [_distinct(item, index) for index in range(count)] if count <= 100_000 else [item] * count

    def _json_schema(self, size):
        """Where any object is allowed, since schemas are the costliest objects."""
        count = size // 40 + 1
        kinds = [
            lambda: {"properties": {f"p{n}": {"type": "string", "maxLength": n} for n in range(count)}},
            lambda: {"enum": [f"value {n}" for n in range(count)]},
            lambda: {"anyOf": [{"type": "integer", "multipleOf": n + 1} for n in range(count)]},
            lambda: {"type": "integer", "multipleOf": size * 6 + 1},
            lambda: {"type": "array", "minItems": size, "items": {"type": "null"}},
            lambda: {"type": "string", "pattern": f"^[a-z]*a[a-z]{{{count}}}$"},
            lambda: {"description": self._text(size, "description")},
            lambda: _nested({"examples": [0] * (size // 2)}, 50),
            lambda: _doubling(min(count, 60)),
        ]
        return self._rng.choice(kinds)()


def _distinct(item, index):
    """Equal stop strings would count as one, and equal tools be refused."""
    if isinstance(item, str):
        return f"{item}{index}"
    if isinstance(item, dict):
        return item | {key: _distinct(item[key], index) for key in ("function", "name") if key in item}
    return item


def _nested(schema, depth):
    return _nested({"items": schema}, depth - 1) if depth else schema


def _doubling(depth):
    """A short schema that is 2**depth long if its references are written out."""
    levels = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": levels | {str(depth): {"type": "null"}}, "$ref": "#/$defs/0"}
