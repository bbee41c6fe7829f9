"""Chat on SmolLM2, over HTTP."""

import json
from typing import Literal

import pydantic
import pytest
import regex

from harness.checkpoints import SMOL
from harness.local_server import serve_locally
from tests.api.client import CHAT, user

REPEAT = "请重复：第五项修炼 😀"


@pytest.fixture(scope="module")
def local_server():
    with serve_locally(SMOL) as server:
        yield server


def test_characters_split_over_tokens_arrive_whole(either):
    text = either.chat(REPEAT, max_tokens=30, stream_interval=1).text
    assert text.startswith("第五项修炼")
    assert "\ufffd" not in text[:-1]


def test_a_banned_script_never_appears(either):
    text = either.chat("请重复：第五项修炼", max_tokens=12, ban_scripts=["Han"]).text
    assert text
    assert not regex.search(r"\p{Han}", text)


def test_the_end_token_has_no_text(either):
    result = either.chat(logit_bias={"2": 100}, skip_special_tokens=False)
    assert (result.text, result.token_ids, result.finish_reason) == ("", [2], "stop")
    assert result.usage["completion_tokens"] == 1


def test_logprob_bytes_are_the_tokens_own(either):
    (entry,) = either.chat(max_tokens=1, logit_bias={"40303": 100}, logprobs=True, top_logprobs=3).logprobs[
        "content"
    ]
    assert entry["bytes"] == [32, 240, 159, 152]
    assert len(entry["top_logprobs"]) == 3
    assert entry["logprob"] < entry["top_logprobs"][-1]["logprob"] < 0


def test_max_completion_tokens(either):
    result = either.chat(max_completion_tokens=3)
    assert (len(result.token_ids), result.finish_reason) == (3, "length")


@pytest.mark.parametrize("begun", ["one two", "one two "])
def test_continuing_the_final_message_gives_only_new_text(either, begun):
    messages = [*user("Count to five in words."), {"role": "assistant", "content": begun}]
    result = either.chat(messages, continue_final_message=True, max_tokens=3)
    assert either.json("/detokenize", {"tokens": result.envelopes[0]["prompt_token_ids"]})["prompt"].endswith(
        begun
    )
    assert result.text == either.json("/detokenize", {"tokens": result.token_ids})["prompt"]
    assert (
        either.chat(messages, continue_final_message=True, max_tokens=3, echo=True).text
        == begun + result.text
    )


def test_a_schema_ends_although_newlines_are_favoured(either):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema | {"additionalProperties": False}},
    }
    result = either.chat(response_format=wanted, logit_bias={"198": 20}, max_tokens=100)
    assert (list(json.loads(result.text)), result.finish_reason) == (["ok"], "stop")


def test_what_this_model_cannot_do_is_refused(either):
    tools = [{"type": "function", "function": {"name": "now"}}]
    for fields, param in [
        ({"tools": tools}, "tool_choice"),
        ({"reasoning_max_tokens": 5}, "reasoning_max_tokens"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"watermarking": True}, "watermarking"),
    ]:
        assert either.refusal(CHAT, {"messages": user("Hello")} | fields)["param"] == param
    either.refusal("/v1/watermark/detect", {"text": "Hello"}, status=404)


def test_a_template_without_tools_is_told_of_them_in_text(client):
    call = {"id": "1", "function": {"name": "now", "arguments": '{"zone": "UTC"}'}}
    messages = [
        *user("Time?"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "noon"},
    ]
    tools = [{"type": "function", "function": {"name": "now", "description": "Reads the clock"}}]
    result = client.chat(messages, tools=tools, tool_choice={"type": "function", "function": {"name": "now"}})
    prompt = client.json("/detokenize", {"tokens": result.envelopes[0]["prompt_token_ids"]})["prompt"]
    assert all(text in prompt for text in ("Reads the clock", '"zone": "UTC"', "noon"))
    assert [(name, json.loads(arguments)) for _, name, arguments in result.calls] == [("now", {})]


def test_the_openai_client_streams_and_parses(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Berlin", "Paris", "Rome"]

    chat, asked = (
        client.openai().chat.completions,
        {"model": SMOL, "messages": user("What is France's capital?")},
    )
    whole = chat.create(**asked, seed=5, max_tokens=8)
    with chat.stream(**asked, seed=5, max_tokens=8) as stream:
        streamed = "".join(event.delta for event in stream if event.type == "content.delta")
    assert streamed == whole.choices[0].message.content
    assert (
        chat.parse(**asked, temperature=0, response_format=Capital).choices[0].message.parsed.city == "Paris"
    )
