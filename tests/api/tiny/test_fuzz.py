"""Whatever a body holds, the answer is a reply or a 4xx, in valid JSON."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.api.client import CHAT, COMPLETIONS, user
from tests.support.models import tools

CALL = {"id": "1", "function": {"name": "roll", "arguments": "{}"}}
HISTORY = [*user([{"type": "text", "text": "Hi"}]), {"role": "assistant", "tool_calls": [CALL]}, *user("So?")]
FORMAT = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": {"type": "null"}}}}
ITEMS = [
    *user("Hi"),
    {"type": "function_call", "name": "roll"},
    {"type": "function_call_output", "output": "3"},
]
TURNS = [
    *user([{"type": "text", "text": "Hi"}]),
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "", "signature": "text:SG0="},
            {"type": "tool_use", "id": "1", "name": "roll", "input": {}},
        ],
    },
    *user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "3"}]}]),
]
BODIES = {
    COMPLETIONS: {
        "prompt": [[5, 6], "Hi"],
        "logit_bias": [[5, 1]],
        "echo": True,
        "logprobs": 1,
        "stop": ["a"],
    },
    CHAT: {"messages": HISTORY, "tools": tools(strict=True), "response_format": FORMAT},
    "/v1/responses": {
        "input": ITEMS,
        "tools": [{"type": "function", "name": "roll"}],
        "text": {"format": {"type": "text"}},
    },
    "/v1/messages": {
        "messages": TURNS,
        "tools": [{"name": "roll", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "roll"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/generate": {"input_ids": [5, 6], "return_logprob": True, "sampling_params": {"regex": "a+"}},
    "/v2/models/{name}/generate": {"text_input": "Hi", "parameters": {"bad_words": ["a"]}},
    "/tokenize": {"messages": HISTORY},
    "/detokenize": {"tokens": [5, 6]},
    "/v1/watermark/detect": {"token_ids": [5, 6]},
}
EDGES = [
    0,
    1,
    -1,
    2,
    20,
    2**31,
    2**64,
    1e-40,
    1e30,
    0.5,
    "",
    "auto",
    "required",
    "\0",
    "\ud800",
    [],
    {},
    [[]],
    [2],
]
values = st.recursive(
    st.sampled_from(EDGES) | st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "5", "$ref", "regex"]), inner)
    ),
    max_leaves=4,
)


def mutate(draw, value):
    """`value` with one of its parts, at any depth, replaced or removed."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 5)) == 0:
        return draw(values)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = mutate(draw, copy[key])
    return copy


@pytest.fixture
def field_names(client):
    paths = client.json("/openapi.json")["paths"]
    return {
        path: list(paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"])
        for path in BODIES
    }


@pytest.mark.parametrize("path", BODIES)
@settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_no_body_breaks_the_server(client, field_names, path, data):
    body = BODIES[path] | ({"max_tokens": 2} if "max_tokens" in field_names[path] else {})
    if data.draw(st.booleans()):
        name = data.draw(st.sampled_from(list(BODIES[path])))
        body[name] = mutate(data.draw, body[name])
    else:
        body[data.draw(st.sampled_from(field_names[path]))] = data.draw(values)
    response = client.request(path.replace("{name}", "other"), json.dumps(body).encode())
    assert response.status in (200, 400, 404, 413), response.text
    if response.headers["content-type"] == "application/json":
        assert ("error" in response.json and response.json["error"] is not None) == (response.status != 200)
    else:
        assert "server_error" not in json.dumps(response.events)
