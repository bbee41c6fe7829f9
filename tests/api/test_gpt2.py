"""Text completions on gpt2, over HTTP."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness.checkpoints import GPT2
from harness.local_server import serve_locally
from harness.servers import serve
from tests.api.client import CHAT, COMPLETIONS, user
from tests.api.conftest import also_on_ray

CAT = {"logit_bias": {"3797": 100}}
SETTINGS = {"unknown_fields": "warn", "exclude_input_in_output": True}


@pytest.fixture(scope="module")
def local_server():
    with serve_locally(GPT2, **SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def ray_server(cluster):
    with serve(GPT2, cluster=cluster, **SETTINGS) as server:
        yield server


def test_tokens_that_end_inside_characters(either):
    assert either.complete(max_tokens=3, logit_bias={"47490": 100}).text == "\ufffd\ufffd橶橶\ufffd"


@also_on_ray
def test_a_real_replacement_character_is_not_held_back(client):
    result = replace(client, stream=True).complete(max_tokens=3, logit_bias={"4210": 100}, stream_interval=1)
    assert [chunk["choices"][0]["text"] for chunk in result.envelopes[:-1]] == ["\ufffd"] * 3


def test_a_stop_string_over_two_tokens(either):
    result = either.complete(**CAT, stop=[" cat cat"])
    assert (result.text, result.finish_reason, result.details["stop_reason"]) == ("", "stop", " cat cat")
    assert result.usage["completion_tokens"] == 2
    assert either.complete(**CAT, stop="at c", include_stop_str_in_output=True).text == " cat c"


def test_text_held_for_a_failed_match_is_sent_once(either):
    assert either.complete(**CAT, max_tokens=3, stop=[" cat dog", ""]).text == " cat cat cat"


@also_on_ray
def test_bad_requests_leave_a_running_stream_unharmed(client):
    streamed = replace(client, stream=True)
    bad = [{"logit_bias": {key: 1}} for key in ("50257", "-1", "cat")]
    bad += [{"logit_bias": {"5": math.nan}}, {"repetition_penalty": 0}]
    with ThreadPoolExecutor() as threads:
        neighbour = threads.submit(streamed.complete, **CAT, max_tokens=24)
        for fields, each in itertools.product(bad, (client, streamed)):
            ((name, value),) = fields.items()
            error = each.refusal(COMPLETIONS, {"prompt": "Hello"} | fields)
            assert error["param"] == name
            assert (next(iter(value)) if value else name) in error["message"]
    assert neighbour.result().text == " cat" * 24


@also_on_ray
def test_thirty_thousand_bans(either):
    bans = dict.fromkeys(map(str, range(30_000)), -100)
    assert (
        min(either.complete(max_tokens=8, temperature=1, seed=1, ignore_eos=True, logit_bias=bans).token_ids)
        >= 30_000
    )


def test_a_bad_word_beats_a_bias(either):
    fields = {"max_tokens": 4, "logit_bias": {"3576": 100}}
    assert "London" in either.complete(**fields).text
    assert "London" not in either.complete(**fields, bad_words=["London"]).text


def test_no_splitting_spells_a_bad_word(client):
    for pieces in (["L", "ondon"], ["Lon", "don"], ["Lo", "nd", "on"], list("Lond")):
        ids = [token for piece in pieces for token in client.json("/tokenize", {"prompt": piece})["tokens"]]
        # The bias spells the word in these pieces. Once it is banned, the regex leaves only the x.
        fields = {
            "logit_bias": dict.fromkeys(ids, 100),
            "structured_outputs": {"regex": "L(o(n(d(o(n|x)|x)|x)|x)|x)"},
        }
        assert client.complete(**fields).text == "London"
        assert client.complete(**fields, bad_words=["London"]).text.endswith("x")


def test_echoed_logprobs_are_raw_and_finite(either):
    result = either.complete("Hello there, you", max_tokens=2, temperature=1, top_k=1, logprobs=5, echo=True)
    logprobs = result.logprobs
    assert "".join(logprobs["tokens"]) == result.text
    assert logprobs["tokens"][:4] == ["Hello", " there", ",", " you"]
    assert logprobs["text_offset"] == list(itertools.accumulate(map(len, logprobs["tokens"][:-1]), initial=0))
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    for token, value, top in list(
        zip(*map(logprobs.get, ("tokens", "token_logprobs", "top_logprobs")), strict=True)
    )[1:]:
        assert top[token] == value
        assert len(top) in (5, 6)
        assert all(-30 < other < 0 for other in top.values())


@also_on_ray
def test_scoring_a_prompt_gives_the_logprobs_of_generating_it(either):
    generated = either.complete([15496], max_tokens=4, logprobs=0)
    scored = either.complete([15496, *generated.token_ids], max_tokens=0, logprobs=0, echo=True)
    assert scored.logprobs["token_logprobs"] == [None, *generated.logprobs["token_logprobs"]]
    assert (scored.text, scored.finish_reason) == ("Hello" + generated.text, "length")


def test_prompts_at_the_edge_of_the_context(either):
    result = either.complete([3797] * 1023, **CAT)
    assert (result.token_ids, result.finish_reason) == ([3797], "length")
    for length in (1024, 1025):
        assert either.refusal(COMPLETIONS, {"prompt": [3797] * length})["message"] == (
            f"prompt is too long: {length} tokens. This model's maximum context length is 1024 tokens."
        )


def test_empty_prompts(either):
    assert either.refusal(COMPLETIONS, {"prompt": []})["param"] == "prompt"
    for prompt in ("", [""]):
        assert either.complete(prompt, max_tokens=1).details["prompt_token_ids"] == [50256]


def test_a_model_without_a_template_refuses_chat(either):
    assert "no chat template" in either.refusal(CHAT, {"messages": user("Hello")})["message"]


@also_on_ray
def test_unknown_fields_can_be_named_in_a_header(either):
    body = {"prompt": "Hello", "max_tokens": 1, "stream": either.stream, "colour": 1, "a\r\nb: é": 2}
    assert (
        either.request(COMPLETIONS, body).headers["x-sameseed-unknown-fields"]
        == "colour, a%0D%0Ab%3A%20%C3%A9"
    )
    assert either.refusal(COMPLETIONS, {"prompt": "Hello", "num_beams": 2})["param"] == "num_beams"


def test_the_server_can_leave_tritons_input_out(client):
    body, path = {"text_input": "Hello", "max_tokens": 1} | CAT, "/v2/models/ensemble/generate"
    assert client.json(path, body)["text_output"] == " cat"
    assert client.json(path, body | {"exclude_input_in_output": False})["text_output"] == "Hello cat"


@also_on_ray
@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI is retiring text completions
def test_the_openai_client(client):
    api = client.openai()
    (model,) = api.models.list()
    assert (model.id, model.max_model_len) == (GPT2, 1024)
    assert api.models.retrieve(GPT2) == model
    whole = api.completions.create(model=GPT2, prompt="Hello", seed=3)
    chunks = api.completions.create(model=GPT2, prompt="Hello", seed=3, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert whole.usage.completion_tokens == 16
