"""Every route and `LLM` give the same reply, and SGLang's and Triton's routes keep their own shapes."""

import asyncio
import itertools
import json
import re
from unittest.mock import Mock

import pytest

from sameseed.core.errors import RequestError
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.batch.results import make_result
from sameseed.local_backend import LocalBackend
from tests.api.client import user
from tests.api.conftest import also_on_ray
from tests.api.tiny.conftest import CONTEXT, KEY, NAME
from tests.support.models import END

TRITON = f"/v2/models/{NAME}/generate"
TRITON_STREAM = "/v2/models/ensemble/versions/1/generate_stream"


def joined(events, key):
    return "".join(event[key] for event in events if key in event)


@also_on_ray
@pytest.mark.parametrize("cut", [0, 9])
def test_one_seeded_request_through_every_door(client, llm, tokenizer, cut):
    prompt = tokenizer.apply_chat_template(user("Hello"), add_generation_prompt=True, tokenize=False)
    fields = {"seed": 11, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2, "ignore_eos": True}
    fields["completion_token_ids"] = llm.generate(prompt, max_tokens=24, **fields)[0].token_ids[:cut]
    sglang = {"text": prompt, "sampling_params": fields | {"max_new_tokens": 24}}
    triton = {"text_input": prompt, "max_tokens": 24, "parameters": fields, "exclude_input_in_output": True}
    responses = {"input": "Hello", "max_output_tokens": 24} | fields
    messages = {"messages": user("Hello"), "max_tokens": 24} | fields
    deltas = [
        each.get("delta", {}) for each in client.request("/v1/messages", messages | {"stream": True}).events
    ]
    texts = [
        llm.generate(prompt, max_tokens=24, **fields)[0].text,
        llm.chat(user("Hello"), max_tokens=24, **fields)[0].text,
        client.complete(prompt, max_tokens=24, **fields).text,
        client.chat(max_tokens=24, **fields).text,
        client.json("/v1/responses", responses)["output"][0]["content"][0]["text"],
        joined(client.request("/v1/responses", responses | {"stream": True}).events, "delta"),
        client.json("/v1/messages", messages)["content"][0]["text"],
        joined(deltas, "text"),
        client.json("/generate", sglang)["text"],
        client.request("/generate", sglang | {"stream": True}).events[-1]["text"],
        client.json(TRITON, triton)["text_output"],
        joined(client.request(TRITON_STREAM, triton).events, "text_output"),
    ]
    assert texts[0]
    assert texts == [texts[0]] * len(texts)
    assert client.complete().envelopes[0]["system_fingerprint"] == llm.system_fingerprint


def test_a_responses_stream_carries_every_id(client):
    body = {
        "input": "Hello",
        "max_output_tokens": 80,
        "seed": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    events = client.request("/v1/responses", body | {"stream": True, "stream_interval": 1}).events
    sent = [token for event in events for token in event.get("token_ids", [])]
    assert len(sent) > 70
    assert sent == events[-1]["response"]["token_ids"][: len(sent)]


@also_on_ray
def test_sglang_streams_cumulatively_to_its_default_length(client):
    body = {"input_ids": [5, 6], "sampling_params": {"sampling_seed": 4, "ignore_eos": True}}
    response = client.request("/generate", body | {"stream": True, "stream_interval": 16})
    assert response.text.endswith("data: [DONE]\n\n")
    assert len(response.events) > 2
    for earlier, later in itertools.pairwise(response.events):
        assert later["text"].startswith(earlier["text"])
        assert earlier["meta_info"]["finish_reason"] is None
    whole = client.json("/generate", body)
    assert response.events[-1]["output_ids"] == whole["output_ids"]
    expected = {
        "prompt_tokens": 2,
        "completion_tokens": 128,
        "seed": 4,
        "finish_reason": {"type": "length", "length": 128},
    }
    assert whole["meta_info"].items() >= expected.items()


def test_sglang_scores_a_prompt_without_generating(client):
    body = {"input_ids": [5, 6, 7, 8], "return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2}
    meta = client.json("/generate", body | {"sampling_params": {"max_new_tokens": 0}})["meta_info"]
    values = client.complete([5, 6, 7, 8], max_tokens=0, echo=True, logprobs=0).logprobs["token_logprobs"]
    assert meta["input_token_logprobs"] == [[None, 6, None], [values[2], 7, None], [values[3], 8, None]]
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [None, 2, 2]
    assert meta["output_token_logprobs"] == []


def test_sglang_batches_and_constraints(client):
    results = client.json("/generate", {"text": ["a", "b"], "sampling_params": {"regex": "[0-9]{3}"}})
    assert [bool(re.fullmatch("[0-9]{3}", result["text"])) for result in results] == [True, True]
    assert results[0]["meta_info"]["finish_reason"] == {"type": "stop", "matched": END}
    body = {"text": "a", "sampling_params": {"json_schema": '{"type": "boolean"}'}}
    assert isinstance(json.loads(client.json("/generate", body)["text"]), bool)
    assert (
        client.refusal("/generate", {"text": "a", "sampling_params": {"max_new_tokens": -1}})["param"]
        == "max_new_tokens"
    )
    assert client.refusal("/generate", {"text": "a", "sampling_params": {"regex": "("}})["param"] == "regex"


def test_sglang_takes_an_id_for_each_prompt(client):
    body = {"text": ["a", "b"], "rid": ["first", "second"], "sampling_params": {"n": 2, "max_new_tokens": 1}}
    assert [each["meta_info"]["id"] for each in client.json("/generate", body)] == ["first"] * 2 + [
        "second"
    ] * 2
    assert client.refusal("/generate", body | {"rid": ["first"]})["param"] == "rid"


def test_sglangs_descriptions(client):
    model, server = client.json("/model_info"), client.json("/server_info")
    assert (model, server) == (client.json("/get_model_info"), client.json("/get_server_info"))
    assert (model["is_generation"], model["served_model_name"]) == (True, NAME)
    assert (server["context_length"], server["max_running_requests"]) == (CONTEXT, 4)
    assert KEY not in json.dumps(server)


def test_sglangs_health_route_generates_a_token(client, server, monkeypatch):
    before = server.engine.stats().reply_tokens
    response = client.request("/health_generate")
    assert (response.status, response.text, server.engine.stats().reply_tokens) == (200, "", before + 1)
    for status, health in [(429, 200), (503, 503)]:
        monkeypatch.setattr(LocalBackend, "generate", Mock(side_effect=RequestError("No.", status=status)))
        assert client.request("/health_generate").status == health


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        ("/chat/completions", "chat.completion"),
        ("v1/chat/completions/", "chat.completion"),
        ("/openai/v1/chat/completions", "chat.completion"),
        ("/openai/deployments/mine/chat/completions?api-version=2024-10-21", "chat.completion"),
        ("/v1/messages?beta=true", "message"),
        ("/openai/deployments/mine/embeddings", None),
    ],
)
def test_a_batch_lines_url(llm, url, kind):
    body = json.dumps({"messages": user("Hello"), "max_tokens": 2, "ignore_eos": True, "stream": True})
    result = make_result(Line(1, 1, "a"), *asyncio.run(llm._host.service.answer(url, body.encode())))
    response = json.loads(result.data)["response"]
    if kind:
        assert response["body"].get("object", response["body"].get("type")) == kind
        assert (result.reply_tokens, result.fingerprint) == (2, llm.system_fingerprint)
    else:
        assert (response["status_code"], url in result.message) == (404, True)


@pytest.mark.parametrize("bad_words", ["", ["1."]])
def test_tritons_two_routes_agree_without_a_seed(client, bad_words):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": r"([第五项😀]{2}1[.,]){8}"}
    body = {
        "text_input": "请重复",
        "id": "mine",
        "max_tokens": 200,
        "bad_words": bad_words,
        "stop_words": "",
    } | guide
    whole, response = client.json(TRITON, body), client.request(TRITON_STREAM, body | {"stream_interval": 1})
    assert whole["text_output"] == "请重复" + joined(response.events, "text_output")
    assert ("1." in whole["text_output"]) != bool(bad_words)
    assert whole.items() >= {"id": "mine", "model_name": NAME, "model_version": "1"}.items()
    assert "[DONE]" not in response.text


@also_on_ray
def test_tritons_spellings(client):
    def output(**fields):
        body = {"text_input": "a", "sampling_param_max_tokens": 3, "pad_id": 2, "return_token_ids": True}
        body["temperature"] = 1
        return client.json(TRITON, body | fields)["token_ids"]

    assert (
        output(random_seed=5) == output(sampling_param_seed=5) == output(parameters={"seed": 5}) != output()
    )
    assert output(logit_bias={"9": 100}, end_id=9) == [9]
    assert output(logit_bias={END: 100}, end_id=-1) == [END] * 3
    assert len(output(logit_bias={END: 100}, end_id=END, min_length=1)) == 2
    body = {"text_input": "a", "max_tokens": 3, "logit_bias": {"9": 100}, "stream_interval": 1}
    cumulative = client.request(TRITON_STREAM, body | {"accumulate_tokens": True}).events
    (single,) = client.request(TRITON_STREAM, body | {"streaming": False}).events
    assert [event["text_output"] for event in cumulative] == [
        single["text_output"][:size] for size in (1, 2, 3)
    ]


def test_triton_samples_as_tensorrt_llm_does(client):
    same = {"seed": 3, "max_tokens": 12, "ignore_eos": True}

    def output(**fields):
        return client.json(TRITON, {"text_input": "Hello", "return_token_ids": True} | same | fields)[
            "token_ids"
        ]

    greedy, top_k = (
        client.complete(**same, **fields).token_ids for fields in ({}, {"temperature": 1, "top_k": 40})
    )
    assert output() == output(top_p=0) == output(top_k=0, top_p=0, temperature=1) == greedy
    assert output(top_k=40, top_p=0) == output(top_k=40) == top_k != greedy
    assert greedy != output(temperature=1) == output(top_p=1) == output(min_p=0)


@also_on_ray
def test_tritons_metadata_and_errors(client):
    assert client.json("/v2")["extensions"] == ["generate"]
    assert client.json(f"/v2/models/{NAME}")["name"] == NAME
    assert client.request("/v2/models/tensorrt_llm_bls/ready").status == 200
    for path, body, status, word in [
        (TRITON, {"text_input": "a", "beam_width": 2}, 400, "beam_width"),
        (TRITON_STREAM, {"max_tokens": 1}, 400, "text_input"),
        ("/v2/models/missing/generate", {"text_input": "a"}, 404, "missing"),
        ("/v2/models/ensemble/versions/2/ready", None, 404, "version"),
    ]:
        response = client.request(path, body)
        assert (response.status, word in response.json["error"]) == (status, True)
