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
    "/v1/messages": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hello"}]},
    "/generate": {"text": "Hello"},
    "/v2/models/{name}/generate": {"text_input": "Hello"},
    "/v2/models/{name}/generate_stream": {"text_input": "Hello"},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
    "/v1/watermark/detect": {"text": "Hello"},
}
# The base's field that must go if one of these is given.
REPLACES = {"input_ids": "text", "token_ids": "text", "messages": "prompt"}
TOOL_CHOICES = {False: ["auto", "required"], True: [{"type": "auto"}, {"type": "any"}]}  # true for Anthropic
# Each makes a large field cost more.
TRUNCATIONS = [{"truncate_prompt_tokens": -1}, {"truncate_prompt_tokens": 2**31 - 1}]
MULTIPLIERS = {
    "/v1/completions": [
        {"n": 128},
        {"prompt": ["Hello"] * 8},
        {"echo": True, "logprobs": 20, "return_token_ids": True},
        {"stream": True},
        *TRUNCATIONS,
    ],
    "/v1/chat/completions": [
        {"n": 128},
        {"echo": True, "continue_final_message": True},
        {"prompt_logprobs": 20},
        {"stream": True},
        *TRUNCATIONS,
    ],
    "/v1/responses": [{"top_logprobs": 20}, {"stream": True}, *TRUNCATIONS],
    "/v1/messages": [{"stream": True}, *TRUNCATIONS],
    "/generate": [
        {"n": 128},
        {"return_logprob": True, "top_logprobs_num": 20, "logprob_start_len": 0},
        {"stream": True},
        *TRUNCATIONS,
    ],
    "/v2/models/{name}/generate": TRUNCATIONS,
    "/v2/models/{name}/generate_stream": [{"accumulate_tokens": True}, *TRUNCATIONS],
    "/tokenize": [{"return_token_strs": True}],
}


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
    for extra in MULTIPLIERS.get(path, []):
        body |= extra if rng.random() < 0.4 else {}
    body.pop(REPLACES.get(field), None)
    if field == "guided_decoding_guide":
        body["guided_decoding_guide_type"] = "ebnf_grammar"
    if field in ("tools", "tool_choice"):
        body["tool_choice"] = rng.choice(TOOL_CHOICES["/messages" in path])
    grower = Grower(description["components"]["schemas"], rng)
    while True:
        value = grower.bias(size) if field == "logit_bias" else grower.grow(properties[field], size, field)
        if len(data := _encode(body | {field: value})) <= size:
            return Case(path, field, data)
        # JSON's punctuation and escapes made it too large, and the server would not even read it.
        grower.shrink *= 0.9 * size / len(data)


def hardest_cases():
    """The costliest requests that we know of within the default limits. They need a context of 8,192."""
    completions, chat, text_bytes = "/v1/completions", "/v1/chat/completions", 3 << 19
    brief, scoring = {"prompt": "a", "max_tokens": 1}, {"prompt": [300] * 8000, "max_tokens": 1, "n": 6}
    hello = BASES[chat] | {"max_tokens": 1}
    # Every end of the reply so far could begin each of these words.
    run = {
        "prompt": "a",
        "ignore_eos": True,
        "max_tokens": 1500,
        "allowed_token_ids": [81],
    }  # "a" for SmolLM2
    overlapping = [f"{'a' * (n % 1000 + 9)}{chr(98 + n // 1000)}" for n in range(4096)]
    choices = {"choice": [f"city {n * 7919}" for n in range(20_000)]}
    bodies = {
        "one token a byte": ("/tokenize", {"prompt": "1" * text_bytes, "return_token_strs": True}),
        "most ids": ("/detokenize", {"tokens": [3000] * text_bytes}),
        "most ids to score": (
            "/v1/watermark/detect",
            {"token_ids": [n * n % 49_003 for n in range(text_bytes)]},
        ),
        "most prompt tokens": (completions, brief | {"prompt": [[300] * 4096] * 1000}),
        "most echoed logprobs": (completions, scoring | {"echo": True, "logprobs": 20}),
        "most prompt logprobs": (completions, scoring | {"prompt_logprobs": 20}),
        "most chat logprobs": (
            chat,
            hello | {"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 390, "ignore_eos": True},
        ),
        "most repeated text": (
            "/generate",
            {"text": "a", "max_tokens": 1, "n": 128, "rid": "\x01" * 262_000 + "😀"},
        ),
        "stop ids": (completions, brief | {"prompt": ["a"] * 256, "stop_token_ids": list(range(49_000))}),
        "overlapping bad words": (completions, run | {"bad_words": overlapping}),
        "overlapping stops": (completions, run | {"stop": overlapping[::64]}),
        "large grammar": (completions, brief | {"n": 128, "max_tokens": 8, "structured_outputs": choices}),
        "growing lexer": (
            completions,
            brief | {"n": 4, "max_tokens": 60, "structured_outputs": {"regex": "[a-z ]*[a-m][a-z ]{40}!"}},
        ),
    }
    for name, (path, body) in bodies.items():
        yield Case(path, name, _encode(body))


def _encode(body):
    return json.dumps(body, ensure_ascii=False, separators=",:").encode()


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
