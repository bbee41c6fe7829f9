"""Fields, seeds, choices and usage."""

import math
from dataclasses import replace

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from sameseed.frontend.body.fields import OTHER_FIELDS
from tests.api.client import CHAT, COMPLETIONS, user
from tests.api.conftest import also_on_ray
from tests.api.tiny.conftest import CONTEXT, NAME
from tests.support.models import END

SAMPLED = {"temperature": 1, "max_tokens": 12, "ignore_eos": True}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("max_completion_tokens", -1),
        ("max_completion_tokens", 0),
        ("min_tokens", 17),
        ("temperature", -0.1),
        ("temperature", math.inf),
        ("temperature", "1"),
        ("top_k", -2),
        ("top_k", True),
        ("top_p", 1.1),
        ("min_p", -1),
        ("repetition_penalty", 1e-60),
        ("repetition_scope", "prompt"),
        ("frequency_penalty", 2.1),
        ("n", 129),
        ("seed", 2**64),
        ("seed", -(2**63) - 1),
        ("logprobs", 21),
        ("prompt", [1, "a"]),
        ("prompt", [[1], []]),
        ("prompt", [9999]),
        ("prompt", "\ud800"),
        ("stop_token_ids", [9999]),
        ("completion_token_ids", [9999]),
        ("allowed_token_ids", []),
        ("logit_bias", "none"),
        ("logit_bias_preset", "missing"),
        ("ban_scripts", ["Klingon"]),
        ("truncate_prompt_tokens", 0),
        ("stream_options", {"include_usages": True}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}),
        ("structured_outputs", {"regex": "("}),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("best_of", 2),
        ("guided_json", {}),
    ],
)
def test_a_bad_value_is_refused_by_name(either, name, value):
    error = either.refusal(COMPLETIONS, {"prompt": "Hello", name: value})
    assert error["param"] == name
    assert name in error["message"]


def test_an_unknown_field_gets_a_suggestion(client):
    error = client.refusal(COMPLETIONS, {"prompt": "Hello", "temprature": 0})
    assert error["message"] == 'Unknown field "temprature". Did you mean temperature?'


def test_two_spellings_must_agree(client):
    assert len(client.chat(**SAMPLED, max_completion_tokens=12).token_ids) == 12
    client.refusal(CHAT, {"messages": user("Hello"), "max_tokens": 3, "max_completion_tokens": 4})


def test_null_inert_and_neutral_fields_change_nothing(client):
    quiet = {"top_p": None, "nonsense": None, "user": "me", "store": True, "best_of": 1, "logit_bias": {}}
    assert client.complete(**SAMPLED, seed=1, **quiet).choices == client.complete(**SAMPLED, seed=1).choices


@pytest.mark.parametrize(
    ("path", "official"),
    [
        (CHAT, chat_params.CompletionCreateParamsStreaming),
        (COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming),
        ("/v1/responses", response_create_params.ResponseCreateParamsStreaming),
        ("/v1/messages", message_create_params.MessageCreateParamsStreaming),
        ("/v1/messages", beta_params.MessageCreateParamsStreaming),
    ],
)
def test_every_field_of_the_official_clients_is_known(client, path, official):
    body = client.json("/openapi.json")["paths"][path]["post"]["requestBody"]
    implemented = body["content"]["application/json"]["schema"]["properties"]
    assert set(official.__annotations__) - set(implemented) - set(OTHER_FIELDS) == set()


def test_every_reply_can_be_replayed_from_its_seed(either):
    result = either.complete(["Hello", "Hello"], **SAMPLED, n=2, seed=-1)
    seeds = [choice.seed for choice in result.choices]
    assert len(set(seeds)) == 4
    assert all(0 <= seed < 2**53 for seed in seeds)
    assert all(envelope["id"].endswith(f"-{seeds[0]}") for envelope in result.envelopes)
    assert result.envelopes[0]["choices"][0]["seed"] in seeds
    for choice in result.choices:
        assert either.complete(**SAMPLED, seed=choice.seed).token_ids == choice.token_ids


def test_each_prompt_gets_what_it_would_alone(either):
    prompts = ["The cat", [5, 6, 7]]
    together = either.complete(prompts, **SAMPLED, seed=2**64 - 2).choices
    assert [choice.text for choice in together] == [
        either.complete(p, **SAMPLED, seed=-2).text for p in prompts
    ]


@also_on_ray
def test_three_choices_count_their_prompt_once(either):
    result = either.chat(**SAMPLED, n=3, seed=7)
    assert len({choice.text for choice in result.choices}) == 3
    assert [choice.finish_reason for choice in result.choices] == ["length"] * 3
    assert result.choices[0].text == either.chat(**SAMPLED, seed=7).text
    assert result.usage["prompt_tokens"] == either.json("/tokenize", {"messages": user("Hello")})["count"]
    assert result.usage["completion_tokens"] == 36


@also_on_ray
def test_prefixes_are_shared_only_under_one_salt(client):
    def cached(salt):
        usage = client.complete(list(range(3, 203)), max_tokens=1, cache_salt=salt).usage
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("mine") > 0, cached("mine") > 0, cached("yours") > 0] == [False, True, False]


def test_usage_is_streamed_only_when_asked_for(client):
    def chunks(**options):
        return client.request(
            CHAT, {"messages": user("Hi"), "stream": True, "stream_options": options} | SAMPLED
        ).events

    *others, last = chunks(include_usage=True)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 12)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in others + chunks())
    assert all(
        "usage" not in chunk for chunk in chunks(continuous_usage_stats=True, include_obfuscation=True)
    )
    continuous = chunks(include_usage=True, continuous_usage_stats=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in continuous]
    assert (counts, counts[-1]) == (sorted(counts), 12)
    assert client.chat(max_tokens=1, stream_options={"include_usage": True}).usage  # vLLM would refuse it


def test_text_parts_are_kept_in_every_role(either, tokenizer):
    roles = ("developer", "user", "assistant", "tool")
    messages = [
        {
            "role": role,
            "content": [{"type": "text", "text": f"{role} {n}", "cache_control": {}} for n in (1, 2)],
        }
        for role in roles
    ]
    prompt = tokenizer.decode(either.chat(messages, max_tokens=1).envelopes[0]["prompt_token_ids"])
    assert prompt.startswith("<|im_start|>system\n")
    assert all(f"{role} 1\n{role} 2" in prompt for role in roles)
    image = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    assert "image_url" in either.refusal(CHAT, {"messages": image})["message"]


def test_a_prompt_is_cut_only_when_asked(client):
    prompt = [3 + index % 200 for index in range(CONTEXT + 9)]

    def kept(**fields):
        return client.complete(prompt, max_tokens=2, **fields).details["prompt_token_ids"]

    assert kept(truncate_prompt_tokens=5) == prompt[-5:]
    assert kept(truncate_prompt_tokens=5, truncation_side="right") == prompt[:5]
    assert kept(truncate_prompt_tokens=-1) == prompt[-(CONTEXT - 2) :]


def test_a_preset_yields_to_an_inline_bias(client):
    assert client.complete(logit_bias_preset="short").token_ids == [END]
    assert client.complete(logit_bias_preset="short", logit_bias=[[END, 0]]).text == client.complete().text


@also_on_ray
def test_settings_that_leave_no_token_fail_in_the_open(client):
    body = {"prompt": "Hello", "allowed_token_ids": [END], "min_tokens": 1}
    message = client.refusal(COMPLETIONS, body)["message"]
    assert client.request(COMPLETIONS, body | {"stream": True}).events[-1]["error"]["message"] == message


def test_prompt_logprobs_rank_each_token(either):
    first, *rest = either.complete([5, 6, 7], max_tokens=1, prompt_logprobs=2).details["prompt_logprobs"]
    assert first is None
    for token, candidates in zip("67", rest, strict=True):
        assert {entry["rank"] for entry in candidates.values()} == {1, 2, candidates[token]["rank"]}


def test_line_separators_are_escaped_in_a_stream(client):
    text = "a\u2028b\u2029c\u0085d"
    assert replace(client, stream=True).complete(structured_outputs={"choice": [text]}).text == text


@also_on_ray
def test_watermarks_are_reported_and_detected(either):
    fields = SAMPLED | {"max_tokens": 60, "seed": 1}
    for wanted in (True, False):
        result = either.complete(**fields, watermarking=wanted)
        detection = either.json("/v1/watermark/detect", {"token_ids": result.token_ids})
        assert result.details["watermarked"] == detection["is_watermarked"] == wanted
    assert not either.complete(**fields | {"temperature": 0}).details["watermarked"]
    assert not either.json("/v1/watermark/detect", {"text": "The cat sat on the mat. " * 40})[
        "is_watermarked"
    ]


@also_on_ray
def test_drafts_are_counted(either):
    details = either.complete([9] * 20, logit_bias={"9": 100}).usage["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] > 0
    assert details["rejected_prediction_tokens"] == 0


def test_models_and_tokenizer_routes(client, tokenizer):
    assert [card["id"] for card in client.json("/v1/models")["data"]] == [NAME, "other"]
    assert client.json(f"/v1/models/{NAME}")["max_model_len"] == CONTEXT
    assert client.complete(model="other").envelopes[0]["model"] == "other"
    assert client.refusal(COMPLETIONS, {"prompt": "Hello", "model": "x"}, 404)["code"] == "model_not_found"
    tokenized = client.json("/tokenize", {"prompt": "naïve 😀", "return_token_strs": True})
    assert (tokenized["tokens"], tokenized["token_strs"]) == (
        tokenizer.encode("naïve 😀"),
        tokenizer.tokenize("naïve 😀"),
    )
    assert client.json("/detokenize", {"tokens": tokenized["tokens"]}) == {"prompt": "naïve 😀"}
    assert client.json("/tokenizer_info")["chat_template"] == tokenizer.chat_template
