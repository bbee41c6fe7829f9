"""Reasoning, and continuing a reply over HTTP."""

from dataclasses import replace

import pytest

from tests.api.client import COMPLETIONS, user
from tests.api.conftest import also_on_ray

THINKING = {"reasoning_effort": "low", "temperature": 1, "seed": 3, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture
def end(tokenizer):
    return tokenizer.convert_tokens_to_ids("</think>")


@pytest.fixture
def endless(tokenizer, end):
    """Settings under which the model writes whole characters and never ends its reasoning by itself."""
    return THINKING | {"allowed_token_ids": tokenizer.convert_tokens_to_ids(list("abcdef"))}


@pytest.mark.parametrize(
    ("fields", "budget"), [({}, 16), ({"reasoning_max_tokens": 5}, 5), ({"thinking_token_budget": 0}, 0)]
)
def test_the_budget_forces_the_end_marker(either, endless, end, fields, budget):
    result = either.chat(**endless, **fields)
    assert result.token_ids.index(end) == len(result.reasoning) == budget
    assert len(result.text) == 19 - budget
    assert result.details["reasoning_capped"]
    assert result.usage["completion_tokens_details"]["reasoning_tokens"] == budget


def test_reasoning_without_a_cap_or_hidden_or_off(either, endless):
    uncapped = either.chat(**endless, reasoning_max_tokens=-1)
    assert (len(uncapped.reasoning), uncapped.text, uncapped.details["reasoning_capped"]) == (20, "", False)
    hidden = either.chat(**endless, include_reasoning=False)
    assert (hidden.reasoning, hidden.text) == ("", either.chat(**endless).text)
    off = either.chat(**endless | {"reasoning_effort": "none"})
    assert (off.reasoning, len(off.text)) == ("", 20)


def test_a_bare_prompt_has_no_default_budget(client, endless):
    del endless["reasoning_effort"]
    assert "</think>" not in client.complete("<think>", **endless).text
    assert client.complete("<think>", **endless, reasoning_max_tokens=4).text.index("</think>") == 4


def test_stops_and_grammars_apply_only_to_the_answer(either, endless):
    stopped = either.chat(**endless, stop=list("abcdef"))
    assert (len(stopped.reasoning), stopped.text, stopped.finish_reason) == (16, "", "stop")
    fields = endless | {
        "ignore_eos": False,
        "allowed_token_ids": [2, *endless["allowed_token_ids"]],
        "min_tokens": 10,
    }
    chosen = either.chat(**fields, reasoning_max_tokens=10, structured_outputs={"choice": ["fed"]})
    assert (len(chosen.reasoning), chosen.text) == (10, "fed")


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_accepted_in_the_history(client, tokenizer, key):
    messages = [*user("Hi"), {"role": "assistant", "content": "Yes", key: "Hmm"}, *user("So?")]
    assert "<think>Hmm</think>Yes" in tokenizer.decode(
        client.json("/tokenize", {"messages": messages})["tokens"]
    )


@also_on_ray
def test_a_client_can_continue_from_any_chunk(client):
    fields = THINKING | {
        "reasoning_max_tokens": 8,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "stop": "zzz",
    }
    streamed = replace(client, stream=True)
    unbroken = streamed.chat(**fields, stream_interval=1)
    ids, reasoning, text = [], "", ""
    for index, chunk in enumerate(unbroken.envelopes[:-2]):
        choice = chunk["choices"][0]
        ids += choice["token_ids"]
        reasoning += choice["delta"].get("reasoning", "")
        text += choice["delta"].get("content", "")
        rest = (client, streamed)[index % 2].chat(**fields, completion_token_ids=ids)
        assert ids + rest.token_ids == unbroken.token_ids
        assert (reasoning + rest.reasoning, text + rest.text) == (unbroken.reasoning, unbroken.text)
        assert rest.usage["prompt_tokens"] == unbroken.usage["prompt_tokens"] + len(ids)
    assert reasoning
    assert text


@also_on_ray
def test_continuations_that_cannot_be(either):
    for fields in ({"n": 2}, {"prompt": ["a", "b"]}, {"structured_outputs": {"choice": ["no"]}}):
        error = either.refusal(COMPLETIONS, {"prompt": "Hello", "completion_token_ids": [5]} | fields)
        assert error["param"] == "completion_token_ids"
