"""The details of OpenAI's routes that its client, and programs written for vLLM, depend on."""

from dataclasses import replace

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.client import CHAT, user
from tests.api.tiny.conftest import NAME
from tests.support.models import END, tools

RESPONSES = "/v1/responses"
BRIEF = {"logit_bias": {str(END): 100}, "temperature": 1, "seed": 1, "reasoning_max_tokens": 0}
FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in tools()]
typed_events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python


def test_the_model_list_may_end_in_a_slash(client):
    assert client.json("/v1/models/") == client.json("/v1/models")


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_lie_within_a_text_that_a_stop_string_cuts_inside_a_token(either, tokenizer, echo):
    (token,) = tokenizer.encode(" the")
    result = either.complete(
        logit_bias={token: 100}, stop="he the t", logprobs=0, echo=echo, stream_interval=1
    )
    start = len("Hello") * echo
    assert result.text[start:] == " t"
    assert result.logprobs["text_offset"][-3:] == [start, start + 2, start + 2]


def test_prompt_logprobs_are_null_unless_they_are_asked_for(client):
    assert client.chat(max_tokens=1).envelopes[0]["prompt_logprobs"] is None
    assert client.complete(max_tokens=1).details["prompt_logprobs"] is None
    assert "prompt_logprobs" not in replace(client, stream=True).complete(max_tokens=1).details


def test_responses_are_valid_under_the_clients_types(client):
    body = BRIEF | {
        "input": "Hello",
        "reasoning": {"effort": "low", "summary": "detailed", "context": "auto"},
        "reasoning_max_tokens": 3,
        "tools": FLAT_TOOLS,
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "roll"}],
        },
    }
    for fields, kinds in [
        ({}, ["reasoning", "function_call"]),
        ({"tool_choice": "none"}, ["reasoning", "message"]),
    ]:
        asked = body | fields | {"min_tokens": 6}
        whole = Response.model_validate(client.json(RESPONSES, asked))
        streamed = client.request(
            RESPONSES, asked | {"stream": True, "stream_options": {"include_obfuscation": True}}
        )
        final = typed_events(streamed.events)[-1].response
        assert [item.type for item in whole.output] == [item.type for item in final.output] == kinds
        assert whole.usage.input_tokens_details.cache_write_tokens == 0


def test_only_the_allowed_tools_are_called(client):
    fields = BRIEF | {"parallel_tool_calls": False}
    for flat, nested in zip(FLAT_TOOLS, tools(), strict=True):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [nested]}}
        choices = client.chat(tools=tools(), tool_choice=choice, n=4, **fields).choices
        assert {each.calls[0][1] for each in choices} == {flat["name"]}
        choice = {"type": "allowed_tools", "mode": "required", "tools": [flat]}
        body = {"input": "Hello", "tools": FLAT_TOOLS, "tool_choice": choice} | fields
        assert client.json(RESPONSES, body)["output"][-1]["call_id"] == choices[0].calls[0][0]
    assert client.refusal(RESPONSES, body | {"tools": FLAT_TOOLS[:1]})["param"] == "tool_choice"
    assert (
        client.refusal(CHAT, {"messages": user("Hi"), "tool_choice": {"type": "allowed_tools"}})["param"]
        == "tool_choice"
    )


@pytest.mark.parametrize(("context", "is_kept"), [("all_turns", True), ("current_turn", False)])
def test_reasoning_context_decides_whether_earlier_turns_keep_their_reasoning(
    client, tokenizer, context, is_kept
):
    items = [
        *user("Hi"),
        {"type": "reasoning", "content": "Hmm"},
        {"role": "assistant", "content": "Yes"},
        *user("So?"),
    ]
    body = {"input": items, "reasoning": {"context": context}, "max_tokens": 1, "return_token_ids": True}
    assert ("Hmm" in tokenizer.decode(client.json(RESPONSES, body)["prompt_token_ids"])) == is_kept


@pytest.mark.parametrize("interval", [1, 100])
def test_a_failure_in_a_responses_stream_is_typed_and_keeps_what_came_before(client, interval):
    dead_end = BRIEF | {
        "structured_outputs": {"regex": "abc"},
        "bad_words": ["abc"],
        "stream_interval": interval,
    }
    events = typed_events(client.request(RESPONSES, {"input": "Hello", "stream": True} | dead_end).events)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(getattr(event, "delta", "") for event in events) == "ab"
    error, failed = events[-2:]
    assert (events[0].type, error.type, failed.type) == ("response.created", "error", "response.failed")
    assert (failed.response.status, failed.response.error.message) == ("failed", error.message)
    with pytest.raises(openai.APIError) as raised:
        list(client.openai().responses.create(model=NAME, input="Hello", stream=True, extra_body=dead_end))
    assert raised.value.message == error.message
