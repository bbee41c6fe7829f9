"""Anthropic's Messages API, through the official client."""

import json
import threading
from dataclasses import replace
from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest

from sameseed.frontend.http import replying
from tests.api.client import user
from tests.api.conftest import also_on_ray
from tests.api.tiny.conftest import CONTEXT, KEY, NAME
from tests.support.models import END, SCHEMAS, tools

MESSAGES = "/v1/messages"
TOOLS = [{"name": name, "input_schema": schema, "strict": True} for name, schema in SCHEMAS.items()]
SEEDED = {"seed": 1, "temperature": 1, "return_token_ids": True}
BRIEF = SEEDED | {"logit_bias": {str(END): 100}}
THINKING = {"type": "enabled", "budget_tokens": 5}
ROLL = {"type": "tool_use", "id": "toolu_01", "name": "roll", "input": {"sides": 6}}
CHAT_ROLL = {"id": "toolu_01", "function": {"name": "roll", "arguments": '{"sides": 6}'}}


def text(words, **extra):
    return {"type": "text", "text": words} | extra


def said(role, *blocks, **extra):
    return {"role": role, "content": list(blocks)} | extra


def result(content, **extra):
    return {"type": "tool_result", "tool_use_id": "toolu_01", "content": content} | extra


@pytest.fixture
def letters(tokenizer):
    """Settings under which each token is one character, and the model ends neither thinking nor reply."""
    return SEEDED | {"allowed_token_ids": tokenizer.convert_tokens_to_ids(list("abcdef"))}


@pytest.fixture
def ask(either):
    """Gives the final message. That of a stream gets the ids of all its events."""
    api = either.anthropic().messages

    def create(own=SEEDED, **fields):
        asked = {"model": NAME, "messages": user("Hello"), "max_tokens": 1000, "extra_body": own} | fields
        if not either.stream:
            return api.create(**asked)
        with api.stream(**asked) as stream:
            ids = [token for event in stream for token in getattr(event, "token_ids", [])]
            return stream.get_final_message().model_copy(update={"token_ids": ids})

    return create


@pytest.fixture
def prompt_of(client, tokenizer):
    def prompt(**body):
        reply = client.json(MESSAGES, {"max_tokens": 0, "return_token_ids": True} | body)
        return tokenizer.decode(reply["prompt_token_ids"])

    return prompt


@also_on_ray
def test_a_tool_loop_has_the_tokens_of_the_chat_route(client, ask):
    chat_fields = {"tools": tools(strict=True), "tool_choice": "required"}
    chat_fields |= {"reasoning_effort": "high", "reasoning_max_tokens": 5}
    twice = BRIEF | {"min_tokens": len(client.chat(**chat_fields, **BRIEF).token_ids)}
    chat = client.chat(**chat_fields, **twice)
    fields = {"tools": TOOLS, "tool_choice": {"type": "any"}, "thinking": THINKING}
    first = ask(twice, **fields)
    thought, *uses = first.content
    assert (first.token_ids, thought.thinking, first.stop_reason) == (
        chat.token_ids,
        chat.reasoning,
        "tool_use",
    )
    assert [(use.id, use.name, use.input) for use in uses] == [
        (*call[:2], json.loads(call[2])) for call in chat.calls
    ]
    assert len(uses) == 2

    results = [result("sunny", tool_use_id=use.id) for use in uses]
    second = ask(BRIEF, messages=[*user("Hello"), first.to_param(), said("user", *results)], **fields)
    calls = [
        {"id": id_, "function": {"name": name, "arguments": written}} for id_, name, written in chat.calls
    ]
    history = [*user("Hello"), {"role": "assistant", "reasoning": chat.reasoning, "tool_calls": calls}]
    history += [{"role": "tool", "tool_call_id": call["id"], "content": "sunny"} for call in calls]
    chat = client.chat(history, **chat_fields, **BRIEF)
    assert (second.prompt_token_ids, second.token_ids) == (
        chat.envelopes[0]["prompt_token_ids"],
        chat.token_ids,
    )
    usage = second.usage
    assert usage.cache_read_input_tokens >= len(first.prompt_token_ids) // 16 * 16 > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == len(second.prompt_token_ids)
    assert usage.output_tokens == len(second.token_ids)


def test_tool_choice(ask):
    eager = BRIEF | {"min_tokens": 150, "reasoning_max_tokens": 0}
    (named,) = ask(eager, tools=TOOLS, tool_choice={"type": "tool", "name": "roll"}).content
    (single,) = ask(
        eager, tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True}
    ).content
    assert named.name == "roll"
    for use in (named, single):
        jsonschema.validate(use.input, SCHEMAS[use.name])


def test_a_call_is_found_unless_tool_choice_is_none(ask, tokenizer):
    opening = str(tokenizer.convert_tokens_to_ids("<tool_call>"))
    eager = SEEDED | {"reasoning_max_tokens": 0, "logit_bias": {opening: 100, str(END): 50}}
    assert ask(eager, tools=TOOLS).content[-1].type == "tool_use"
    (block,) = ask(eager, tools=TOOLS, tool_choice={"type": "none"}, max_tokens=2).content
    assert block.text == "<tool_call>" * 2


def test_a_stream_has_its_events_in_order_and_can_be_continued_after_each(client, letters):
    body = {"messages": user("Hello"), "max_tokens": 9, "thinking": THINKING} | letters
    response = client.request(MESSAGES, body | {"stream": True, "stream_interval": 1})
    events = response.events
    assert [f"event: {event['type']}" for event in events] == response.text.splitlines()[::3]
    assert [
        (event.get("index"), event.get("delta", {}).get("type") or event["type"]) for event in events
    ] == [
        (None, "message_start"),
        *((0, kind) for kind in ["content_block_start", *["thinking_delta"] * 5, "signature_delta"]),
        (0, "content_block_stop"),
        *((1, kind) for kind in ["content_block_start", *["text_delta"] * 3, "content_block_stop"]),
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    whole = client.json(MESSAGES, body)
    assert events[7]["delta"]["signature"] == whole["content"][0]["signature"]
    assert events[-2]["usage"]["output_tokens_details"] == {"thinking_tokens": 5}

    def written(blocks):
        return "".join(block.get("thinking") or block.get("text", "") for block in blocks)

    ids, deltas = [], []
    for event in events:
        if event["type"] == "content_block_delta" and "token_ids" in event:
            ids, deltas = ids + event["token_ids"], [*deltas, event["delta"]]
            rest = client.json(MESSAGES, body | {"completion_token_ids": ids})
            assert written(deltas) + written(rest["content"]) == written(whole["content"])
    assert ids == whole["token_ids"]


@pytest.mark.parametrize(
    ("fields", "same_in_chat"),
    [
        ({}, {}),
        ({"thinking": {"type": "adaptive"}}, {"reasoning_effort": "high"}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            {"reasoning_effort": "none"},
        ),
        ({"thinking": {"type": "between_tools"}}, {"reasoning_effort": "none"}),
    ],
)
def test_thinking_is_the_chat_routes_reasoning(client, ask, letters, fields, same_in_chat):
    chat = client.chat(**letters, **same_in_chat, max_tokens=10)
    blocks = {
        block.type: getattr(block, block.type) for block in ask(letters, max_tokens=10, **fields).content
    }
    assert (blocks.get("thinking", ""), blocks["text"]) == (chat.reasoning, chat.text)
    assert bool(chat.reasoning) == (same_in_chat.get("reasoning_effort", "none") != "none")


def test_omitted_thinking_still_reaches_the_next_turn(ask, letters, tokenizer):
    shown = ask(letters, thinking=THINKING, max_tokens=8)
    hidden = ask(letters, thinking=THINKING | {"display": "omitted"}, max_tokens=8)
    assert (hidden.content[0].thinking, hidden.token_ids) == ("", shown.token_ids)
    following = ask(messages=[*user("Hello"), hidden.to_param(), *user("So?")], max_tokens=1)
    assert f"<think>{shown.content[0].thinking}</think>" in tokenizer.decode(following.prompt_token_ids)


def test_each_reason_to_stop(ask, letters):
    def ending(own, **fields):
        message = ask(own, **fields)
        return message.stop_reason, message.stop_sequence, "".join(block.text for block in message.content)

    written = ending(letters, max_tokens=8)[2]
    assert ending(letters, max_tokens=8) == ("max_tokens", None, written)
    stop = written[3:]
    assert ending(letters, stop_sequences=["x", stop]) == ("stop_sequence", stop, written[:3])
    assert ending(BRIEF) == ("end_turn", None, "")
    assert ending(letters, max_tokens=0) == ("max_tokens", None, "")
    full = {"own": letters | {"truncate_prompt_tokens": CONTEXT - 2}, "messages": user("1" * CONTEXT)}
    assert ending(**full, max_tokens=20_000)[0] == "model_context_window_exceeded"
    assert ending(**full, max_tokens=2)[0] == "max_tokens"


class Roll(pydantic.BaseModel):
    sides: Literal[6, 20]


def test_structured_output(client):
    asked = {"model": NAME, "messages": user("Hello"), "max_tokens": 100, "thinking": {"type": "disabled"}}
    api = client.anthropic().messages
    parsed = api.parse(**asked, output_format=Roll, extra_body=BRIEF).parsed_output
    with api.stream(**asked, output_format=Roll, extra_body=BRIEF) as stream:
        assert stream.get_final_message().parsed_output == parsed
    assert isinstance(parsed, Roll)
    older = {"output_format": {"type": "json_schema", "schema": SCHEMAS["roll"]}}
    (block,) = client.json(MESSAGES, asked | BRIEF | older)["content"]
    jsonschema.validate(json.loads(block["text"]), SCHEMAS["roll"])


@pytest.mark.parametrize(
    ("body", "same_in_chat"),
    [
        (
            {
                "system": [text("A", cache_control={"type": "ephemeral"}), text("B")],
                "messages": user("C") * 2,
            },
            {"messages": [{"role": "system", "content": "A\nB"}, *user("C\nC")]},
        ),
        (
            {"system": [text("x-anthropic-billing-header: cch=1;"), text("A")], "messages": user("C")},
            {"messages": [{"role": "system", "content": "A"}, *user("C")]},
        ),
        (
            {"system": "x-anthropic-billing-header: cch=2;\nA", "messages": user("C")},
            {"messages": [{"role": "system", "content": "A"}, *user("C")]},
        ),
        (
            {"messages": [*user("A"), said("assistant", text("B"))]},
            {"messages": [*user("A"), {"role": "assistant", "content": "B"}], "continue_final_message": True},
        ),
        ({"messages": [*user("A"), {"role": "assistant", "content": ""}]}, {"messages": user("A")}),
        (
            {
                "messages": [
                    *user("A"),
                    said("assistant", {"type": "redacted_thinking", "data": "x"}, text("B"), ROLL),
                    said("user", text("D"), result([text("C"), text("C")], is_error=True)),
                ]
            },
            {
                "messages": [
                    *user("A"),
                    {"role": "assistant", "content": "B", "tool_calls": [CHAT_ROLL]},
                    {"role": "tool", "tool_call_id": "toolu_01", "content": "Error: C\nC"},
                    *user("D"),
                ]
            },
        ),
        (
            {
                "messages": [
                    said("user", {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}})
                ]
            },
            {"messages": user("A\nB")},
        ),
        (
            {
                "messages": [
                    *user("A"),
                    said("system", text("gone"), clear_at="next_user_message"),
                    said("assistant", text("B")),
                    *user("C"),
                    said("system", text("D"), clear_at="next_user_message", output_config={"effort": "low"}),
                ]
            },
            {
                "messages": [*user("A"), said("assistant", text("B")), *user("C"), said("system", text("D"))],
                "reasoning_effort": "low",
            },
        ),
    ],
    ids=["merged", "billing block", "billing line", "continued", "empty", "results", "document", "system"],
)
def test_a_conversation_becomes_the_chat_routes_prompt(client, tokenizer, prompt_of, body, same_in_chat):
    expected = client.json("/tokenize", same_in_chat)["tokens"]
    assert prompt_of(**body) == tokenizer.decode(expected)
    assert client.json(f"{MESSAGES}/count_tokens", body) == {"input_tokens": len(expected)}


def test_tools_can_be_added_and_removed_in_the_conversation(prompt_of):
    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    new = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "fly"}}}
    changes = [change("tool_removal", "weather"), change("tool_removal", "roll"), new]
    messages = [*user("A"), said("system", *changes, change("tool_addition", "roll"))]
    assert prompt_of(tools=TOOLS, messages=messages).startswith("roll\nfly\n<|im_start|>user\nA")


def test_what_a_coding_agent_sends_works_with_default_settings(client):
    """The fields and blocks are those of Claude Code 2.1, and the texts are ours."""
    cached = {"cache_control": {"type": "ephemeral"}}
    asked = {
        "model": "claude-opus-5-6",
        "system": [text("x-anthropic-billing-header: cc_version=2.1;"), text("Be an agent.", **cached)],
        "messages": [
            said("user", text("A reminder."), text("Hello")),
            said("system", text("The folder is empty.", **cached), output_config={"effort": "medium"}),
        ],
        "tools": [
            {"name": name, "input_schema": schema, "defer_loading": True, "eager_input_streaming": True}
            | cached
            for name, schema in SCHEMAS.items()
        ],
        "metadata": {"user_id": '{"device_id": "1"}'},
        "max_tokens": 128_000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
        "betas": ["a-feature-2027-01-01"],
        "extra_body": BRIEF,
    }
    with client.anthropic().beta.messages.stream(**asked) as stream:
        message = stream.get_final_message()
    assert (message.model, message.stop_reason) == (NAME, "end_turn")


def test_tokens_are_counted_past_the_context(client):
    api, asked = client.anthropic().messages, {"model": NAME, "messages": user("1" * 3 * CONTEXT)}
    assert api.count_tokens(**asked).input_tokens > 3 * CONTEXT
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        api.create(**asked, max_tokens=1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": [said("user", text("A"), {"type": "image"})]}, "messages[0].content[1]: An image"),
        ({"messages": [said("user", result([{"type": "image"}]))]}, "text only"),
        ({"messages": [said("user", {"type": "document", "source": {"type": "url"}})]}, "text only"),
        ({"messages": [said("user", {"type": "server_tool_use"})]}, "server_tool_use"),
        ({"messages": [said("user", ROLL)]}, "A tool_use block cannot have the role user"),
        ({"messages": [*user("A"), said("assistant", ROLL)]}, "can be continued only"),
        (
            {"messages": [said("assistant", {"type": "thinking", "thinking": "", "signature": "text:!"})]},
            "damaged",
        ),
        ({"messages": [said("system")]}, "messages has no content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": TOOLS * 2}, "one name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice needs a name"),
        (
            {"thinking": THINKING, "reasoning_max_tokens": 6},
            "thinking.budget_tokens and reasoning_max_tokens",
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "output_config.format ",
        ),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences has 65"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"n": 2}, "n is not supported"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, fields, cause):
    response = client.request(MESSAGES, {"messages": user("Hello"), "stream": True} | fields)
    assert (response.status, response.json["type"]) == (400, "error")
    assert response.json["error"]["type"] == "invalid_request_error"
    assert cause in response.json["error"]["message"]


def test_either_header_carries_the_key_and_errors_have_anthropics_shape(client):
    body, stranger = {"messages": user("Hello"), "max_tokens": 1}, replace(client, key="wrong")
    assert replace(client, key=None).request(MESSAGES, body, {"x-api-key": KEY}).status == 200
    assert stranger.request(MESSAGES, body, {"x-api-key": KEY}).status == 200
    assert client.request(MESSAGES, body, {"x-api-key": "wrong"}).status == 200
    for response, status, kind in [
        (stranger.request(f"{MESSAGES}/count_tokens", body, {"x-api-key": ""}), 401, "authentication_error"),
        (client.request(MESSAGES, body | {"model": "missing"}), 404, "not_found_error"),
        (client.request(f"{MESSAGES}/batches", body), 404, "not_found_error"),
        (
            client.request(f"{MESSAGES}/count_tokens", {"messages": user("1" * 2**21)}),
            413,
            "request_too_large",
        ),
    ]:
        assert (response.status, response.json["type"], response.json["error"]["type"]) == (
            status,
            "error",
            kind,
        )


def test_a_failure_in_a_stream_raises_in_the_client(client):
    dead_end = {"structured_outputs": {"regex": "abc"}, "bad_words": ["abc"], "reasoning_max_tokens": 0}
    asked = {"model": NAME, "messages": user("Hello"), "max_tokens": 9, "extra_body": SEEDED | dead_end}
    with client.anthropic().messages.stream(**asked) as stream:
        with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
            stream.until_done()
        assert stream.current_message_snapshot.content[0].text == "ab"


def test_a_silent_stream_gets_pings(client, server, monkeypatch):
    pinged, step = threading.Event(), server.engine.step
    monkeypatch.setattr(replying, "_PING_SECONDS", 0.01)
    monkeypatch.setattr(server.engine, "step", lambda: pinged.wait(60) and step())
    asked = {"model": NAME, "messages": user("Hello"), "max_tokens": 1, "stream": True}
    with client.anthropic().messages.with_streaming_response.create(**asked) as response:
        lines = response.iter_lines()
        first = next(lines)
        pinged.set()
        assert (first, [*lines][-2]) == ("event: ping", 'data: {"type":"message_stop"}')
