"""Tool calls and structured output, through the official client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.api.client import CHAT, user
from tests.api.conftest import also_on_ray
from tests.api.tiny.conftest import NAME
from tests.support.models import END, SCHEMAS, closed, tools

BRIEF = {"logit_bias": {str(END): 100}, "temperature": 1, "seed": 1, "reasoning_max_tokens": 0}


def check(name, arguments):
    jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@pytest.fixture
def twice(client):
    """Settings under which the reply cannot end after its first call, and ends after the second."""
    once = client.chat(tools=tools(strict=True), tool_choice="required", **BRIEF)
    return BRIEF | {"min_tokens": len(once.token_ids)}


@also_on_ray
def test_two_calls_make_a_round_trip(client, tokenizer, twice):
    chat = client.openai().chat.completions
    asked = {"model": NAME, "tools": tools(strict=True), "tool_choice": "required", "extra_body": twice}
    with chat.stream(messages=user("Hello"), **asked) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert ([call.index for call in calls], choice.finish_reason) == ([0, 1], "tool_calls")
    assert calls[0].id != calls[1].id
    for call in calls:
        check(call.function.name, call.function.arguments)
    whole = chat.create(messages=user("Hello"), **asked).choices[0].message
    assert whole.content is choice.message.content is None
    assert [(c.id, c.function.arguments) for c in whole.tool_calls] == [
        (c.id, c.function.arguments) for c in calls
    ]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls]
    messages = [*user("Hello"), choice.message.model_dump(), *results]
    reply = chat.create(
        model=NAME, messages=messages, tools=tools(), max_tokens=1, extra_body={"return_token_ids": True}
    )
    prompt = tokenizer.decode(reply.prompt_token_ids)
    assert prompt.count('"arguments": {') == prompt.count("sunny") == 2


def test_calls_survive_a_cut_anywhere(llm, twice):
    fields = twice | {"tools": tools(strict=True), "tool_choice": "required"}
    (unbroken,) = llm.chat(user("Hello"), **fields)
    for cut in range(1, len(unbroken.token_ids), 7):
        (head,) = llm.chat(
            user("Hello"), **fields | {"max_tokens": cut, "min_tokens": min(cut, twice["min_tokens"])}
        )
        (rest,) = llm.chat(user("Hello"), **fields, completion_token_ids=head.token_ids)
        assert head.tool_calls + rest.tool_calls == unbroken.tool_calls
        assert (rest.text, rest.finish_reason) == ("", "tool_calls")


def test_a_named_function_or_no_parallel_calls_gives_one_call(either, twice):
    named = either.chat(
        tools=tools(), tool_choice={"type": "function", "function": {"name": "roll"}}, **twice
    )
    single = either.chat(tools=tools(), tool_choice="required", parallel_tool_calls=False, **twice)
    assert [name for _, name, _ in named.calls] == ["roll"]
    assert len(single.calls) == 1


def test_a_strict_tool_is_enforced_once_a_call_opens(either, tokenizer):
    opening = str(tokenizer.convert_tokens_to_ids("<tool_call>"))
    eager = BRIEF | {"logit_bias": {opening: 100, str(END): 50}, "max_tokens": 200}
    ((_, name, arguments),) = either.chat(tools=tools(strict=True), **eager).calls
    check(name, arguments)
    prose = either.chat(tools=tools(strict=True), max_tokens=5, min_tokens=5)
    assert (prose.calls, prose.token_ids) == (
        [],
        either.chat(tools=tools(), max_tokens=5, min_tokens=5).token_ids,
    )
    forbidden = either.chat(tools=tools(strict=True), tool_choice="none", **eager | {"max_tokens": 2})
    assert (forbidden.calls, forbidden.text) == ([], "<tool_call>" * 2)


def test_with_tools_and_a_format_the_reply_is_either(client):
    schema = closed(answer={"type": "boolean"})
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    fields = BRIEF | {"n": 24}
    choices = client.chat(tools=tools(strict=True), response_format=wanted, **fields).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for choice in choices:
        check(*choice.calls[0][1:]) if choice.calls else jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": tools(), "tool_choice": {"function": {"name": "fly"}}}, "tool_choice"),
        ({"tools": tools() * 2}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "shell"}}]}, "tools"),
        (
            {"tools": tools(parameters={"properties": {"a": {"type": "colour"}}}), "tool_choice": "required"},
            "tools",
        ),
        ({"tools": tools(), "structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_bad_chat_fields_are_refused_by_name(either, fields, param):
    assert either.refusal(CHAT, {"messages": user("Hello")} | fields)["param"] == param


class Roll(pydantic.BaseModel):
    sides: Literal[6, 20]


def test_responses_stream_what_they_return(client):
    responses = client.openai().responses
    asked = {"model": NAME, "input": "Hello", "instructions": "Be brief.", "reasoning": {"effort": "low"}}
    extra = BRIEF | {"reasoning_max_tokens": 6, "min_tokens": 8}
    whole = responses.parse(**asked, text_format=Roll, extra_body=extra)
    with responses.stream(**asked, text_format=Roll, extra_body=extra) as stream:
        events = list(stream)
    assert [item.type for item in whole.output] == ["reasoning", "message"]
    assert whole.output_parsed == stream.get_final_response().output_parsed is not None
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind, item in zip(("reasoning_text", "output_text"), whole.output, strict=True):
        assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta") == item.content[0].text
    assert (events[-1].type, whole.status) == ("response.completed", "completed")
    assert whole.usage.output_tokens_details.reasoning_tokens >= 6


def test_responses_make_a_tool_round_trip(client, tokenizer):
    responses, flat = client.openai().responses, [{"type": "function"} | tool["function"] for tool in tools()]
    asked = {"model": NAME, "tools": flat, "extra_body": BRIEF | {"return_token_ids": True}}
    with responses.stream(
        input="Hello", tool_choice={"type": "function", "name": "weather"}, **asked
    ) as stream:
        call = stream.get_final_response().output[-1]
    check(call.name, call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    reply = responses.create(input=[*user("Hello"), call.model_dump(), result], **asked)
    prompt = tokenizer.decode(reply.prompt_token_ids)
    assert '<tool_call>{"name": "weather"' in prompt
    assert "tool\nsunny" in prompt


def test_responses_are_stateless_and_say_when_they_are_cut(client):
    responses = client.openai().responses
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(model=NAME, input="Hello", previous_response_id="resp_1")
    cut = responses.create(model=NAME, input="Hello", max_output_tokens=2, extra_body={"ignore_eos": True})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
