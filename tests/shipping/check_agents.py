"""Run by .ci/shipping. The OpenAI and Anthropic clients each run a tool loop on a model that really calls."""

import json
import uuid
from dataclasses import dataclass

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from harness.servers import serve
from tests.api.client import Client, user
from tests.support.models import closed

MODEL = "ibm-granite/granite-4.0-350m"
PAGE_TOKENS = 16
QUESTION = "What is the weather like in Paris right now?"
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
ARGUMENTS = closed(city={"type": "string", "description": "The name of the city"})


def get_weather(city):
    return json.dumps({"city": city, "temperature_celsius": 17, "sky": "foggy"})


@dataclass
class Turn:
    text: str
    calls: list  # each a name and its arguments
    prompt_tokens: int
    cached_tokens: int


def chat_loop(client, stream, own_fields):
    api, messages = client.openai().chat.completions, user(QUESTION)
    tools = [{"type": "function", "function": WEATHER | {"parameters": ARGUMENTS}}]
    asked = {
        "model": MODEL,
        "messages": messages,
        "tools": tools,
        "max_tokens": 100,
        "extra_body": own_fields,
    }
    for _ in range(3):
        if stream:
            chunks = api.create(**asked, stream=True, stream_options={"include_usage": True})
            state = ChatCompletionStreamState()
            for chunk in chunks:
                state.handle_chunk(chunk)
            reply = state.get_final_completion()
        else:
            reply = api.create(**asked)
        (choice,), usage = reply.choices, reply.usage
        made = choice.message.tool_calls or []
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in made]
        yield Turn(
            choice.message.content or "",
            calls,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )
        if choice.finish_reason == "stop":
            return
        messages.append(choice.message.model_dump(exclude_none=True))
        for call, (_, arguments) in zip(made, calls, strict=True):
            messages.append({"role": "tool", "tool_call_id": call.id, "content": get_weather(**arguments)})


def responses_loop(client, stream, own_fields):
    api, items = client.openai().responses, user(QUESTION)
    tools = [{"type": "function", "parameters": ARGUMENTS} | WEATHER]
    asked = {
        "model": MODEL,
        "input": items,
        "tools": tools,
        "max_output_tokens": 100,
        "extra_body": own_fields,
    }
    for _ in range(3):
        if stream:
            with api.stream(**asked) as events:
                reply = events.get_final_response()
        else:
            reply = api.create(**asked)
        made, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        calls = [(call.name, json.loads(call.arguments)) for call in made]
        yield Turn(reply.output_text, calls, usage.input_tokens, usage.input_tokens_details.cached_tokens)
        if not made:
            return
        items += reply.output
        for call, (_, arguments) in zip(made, calls, strict=True):
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": get_weather(**arguments)}
            )


def messages_loop(client, stream, own_fields):
    api, messages = client.anthropic().messages, user(QUESTION)
    tools = [WEATHER | {"input_schema": ARGUMENTS}]
    asked = {
        "model": MODEL,
        "messages": messages,
        "tools": tools,
        "max_tokens": 100,
        "extra_body": own_fields,
    }
    for _ in range(3):
        if stream:
            with api.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = api.create(**asked)
        made, cached = (
            [block for block in reply.content if block.type == "tool_use"],
            reply.usage.cache_read_input_tokens,
        )
        text = "".join(block.text for block in reply.content if block.type == "text")
        yield Turn(text, [(use.name, use.input) for use in made], reply.usage.input_tokens + cached, cached)
        if reply.stop_reason == "end_turn":
            return
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
            for use in made
        ]
        messages += [reply.to_param(), *user(results)]


def run(loop, client, stream):
    """With a salt of its own, a loop finds in the cache only what it has put there."""
    return list(loop(client, stream, {"temperature": 0, "seed": 1, "cache_salt": uuid.uuid4().hex}))


@pytest.fixture(scope="module")
def client():
    with serve(MODEL, api_key=["secret"], max_model_len=2048) as server:
        yield Client(server.url, "secret")


@pytest.fixture(scope="module")
def first_loop(client):
    return run(chat_loop, client, stream=False)


def test_the_model_calls_the_tool_and_answers_from_its_result(first_loop):
    calling, answering = first_loop
    assert (calling.calls, calling.cached_tokens) == ([("get_weather", {"city": "Paris"})], 0)
    assert ("17" in answering.text, answering.calls) == (True, [])
    assert answering.cached_tokens >= calling.prompt_tokens // PAGE_TOKENS * PAGE_TOKENS > 0


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", [chat_loop, responses_loop, messages_loop])
def test_every_client_gets_the_same_loop_and_the_same_cache_hits(client, first_loop, loop, stream):
    assert run(loop, client, stream) == first_loop
