"""No request may exhaust the server: it is refused before the work, or its large fields are held once."""

import asyncio
import json
import pickle
import tracemalloc

import pytest

from harness.large_bodies import Case
from harness.size_fuzzer import MB, Fuzzer, watched_server
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.settings.configuration import make_settings
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.deployments.engine import engine_replica, loading
from sameseed.frontend.chat import time_limit
from sameseed.frontend.grammar import grammar, trial
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.reply.answer import Choice
from sameseed.frontend.service.service import Service
from sameseed.workers.rules import Rules, SharedRules, matching
from tests.api.client import CHAT, COMPLETIONS, user
from tests.api.conftest import also_on_ray
from tests.api.tiny.conftest import CONTEXT
from tests.support.engines import request

TEXT_BYTES = 3 << 19
LONG = [5] * (CONTEXT - 8)


class NoEngine:
    """A backend that keeps what it is asked to run, and answers 503."""

    async def normalize_bias(self, raw, vocabulary):
        return None

    async def generate(self, requests, **_):
        self.requests = requests
        raise RequestError("It reached the engine.", status=503)


@pytest.fixture
def service(settings):
    def make(**changed):
        made = make_settings(model=settings["model"], **changed)
        return Service(ServedModel(made, open_checkpoint(made.model)), NoEngine())

    return make


def as_batch_line(service, path, body):
    response = asyncio.run(service.answer(path, json.dumps(body).encode()))
    return response.status, json.loads(response.body)["error"]["message"]


@pytest.fixture
def endless(monkeypatch):
    """The fields of a request whose grammar compiles for ever. It is stopped sooner than usual."""
    monkeypatch.setattr(trial, "CAPS", trial.Caps(0.3, 256))
    monkeypatch.setattr(grammar, "trials", trial.Trials())
    schema = {"type": "integer", "multipleOf": 99999989}
    return {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@also_on_ray
def test_a_server_refuses_an_endless_grammar_and_serves_the_next(client, endless):
    assert "too complex to compile" in client.refusal(COMPLETIONS, endless)["message"]
    assert client.complete(structured_outputs={"regex": "yes"}).text == "yes"


def test_a_batch_and_llm_refuse_an_endless_grammar(service, llm, endless):
    status, message = as_batch_line(service(), COMPLETIONS, endless)
    assert status == 400
    assert "too complex to compile" in message
    with pytest.raises(RequestError, match="too complex to compile"):
        llm.generate("a", response_format=endless["response_format"])


def test_a_replica_builds_at_its_start_what_would_pause_the_streams_at_its_first_grammar(
    settings, monkeypatch
):
    engine = loading.load(make_settings(model=settings["model"], kv_cache_tokens=CONTEXT))
    engine_replica._build_tables(engine)
    monkeypatch.setattr(matching, "LLTokenizer", None)
    asked = request([5], grammar=grammar.from_regex("yes", "regex"))
    assert engine.vocabulary.decode(engine.complete([asked])[0].tokens) == "yes"


def test_large_fields_are_held_once_in_the_frontend_on_the_wire_and_in_the_engine(service):
    frontend, ids = service(), list(range(49_000))
    vocabulary = frontend.model.vocabulary
    frontend.model.vocabulary = vocabulary = Vocabulary([*vocabulary.pieces, *(b"%d" % n for n in ids)])
    body = {"stop_token_ids": ids, "min_tokens": 1, "bad_words": [f"{n:0100}" for n in range(1000)]}

    def peak_bytes(prompts):
        tracemalloc.start()
        assert as_batch_line(frontend, COMPLETIONS, body | {"prompt": [[5]] * prompts})[0] == 503
        requests = pickle.loads(pickle.dumps(frontend.backend.requests))
        shared = SharedRules(requests[0], vocabulary)
        assert all(SharedRules.key(request) == SharedRules.key(requests[0]) for request in requests)
        assert len([Rules(request, vocabulary, shared) for request in requests]) == prompts
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(256) < 30 * MB


@pytest.mark.parametrize(
    ("path", "within", "past", "said"),
    [
        (COMPLETIONS, {"prompt": LONG, "echo": True, "logprobs": 20, "n": 24}, {"n": 34}, "logprobs"),
        (
            COMPLETIONS,
            {"prompt": "a", "logprobs": 20, "n": 128, "max_tokens": 999},
            {"ignore_eos": True},
            "logprobs",
        ),
        (
            COMPLETIONS,
            {"prompt": "a", "logprobs": 20, "n": 128, "max_tokens": 999},
            {"min_tokens": 400},
            "logprobs",
        ),
        (
            COMPLETIONS,
            {"prompt": "a" * 300_000, "truncate_prompt_tokens": 9, "n": 128},
            {"structured_outputs": {"regex": f"(?x)a{' ' * (2 << 20)}"}},
            "grammar",
        ),
        (
            CHAT,
            {
                "messages": user("a" * 300_000),
                "continue_final_message": True,
                "truncate_prompt_tokens": 9,
                "n": 128,
            },
            {"echo": True},
            "repeat",
        ),
        ("/generate", {"text": "a", "rid": "a" * 300_000, "n": 100}, {"n": 128}, "repeat"),
    ],
    ids=["echo", "ignore_eos", "min_tokens", "grammar", "message", "rid"],
)
def test_what_must_be_too_large_is_refused_before_any_work(service, path, within, past, said):
    frontend = service()
    assert as_batch_line(frontend, path, within) == (503, "It reached the engine.")
    status, message = as_batch_line(frontend, path, within | past)
    assert status == 413
    assert said in message


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_must_pass_max_reply_bytes_costs_no_step(client, server, stream):
    body = {"prompt": LONG, "echo": True, "logprobs": 20, "n": 2, "stream": stream}
    before = server.engine.stats().prompt_tokens
    assert client.refusal(COMPLETIONS, body, 413)["code"] == "reply_too_large"
    assert server.engine.stats().prompt_tokens == before


def test_prompts_are_limited_together_and_count_more_with_many_choices(service):
    frontend = service(max_prompt_tokens=100)

    def status(lengths, n):
        return as_batch_line(frontend, COMPLETIONS, {"prompt": [[5] * each for each in lengths], "n": n})[0]

    assert [status([50, 50], 8), status([50, 51], 1), status([25, 25], 16), status([25, 26], 16)] == [
        503,
        413,
    ] * 2
    assert status([200], 128) == 503


def test_a_stream_keeps_nothing_that_it_has_sent(client, monkeypatch):
    kept, push = [], Choice.push

    def record(choice, output):
        kept.append(len(choice.whole().logprobs))
        return push(choice, output)

    monkeypatch.setattr(Choice, "push", record)
    body = {"prompt": "a", "logprobs": 1, "ignore_eos": True, "max_tokens": 20, "stream": True}
    assert len(client.request(COMPLETIONS, body).events) > 3
    assert set(kept) == {0}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "The cat sat. " * 1_150_000}),
        ("/tokenize", {"prompt": "é" * (TEXT_BYTES // 2) + "a"}),
        ("/tokenize", {"messages": user("a" * TEXT_BYTES)}),
        ("/v1/watermark/detect", {"text": "a" * (TEXT_BYTES + 1)}),
        ("/v1/watermark/detect", {"token_ids": [5] * (TEXT_BYTES + 1)}),
        ("/detokenize", {"tokens": [5] * (TEXT_BYTES + 1)}),
    ],
    ids=range(6),
)
def test_a_text_route_refuses_more_than_max_text_bytes(client, path, body):
    error = client.refusal(path, body, 413)
    assert error["param"] in body
    assert error["message"].endswith(f"the limit is {TEXT_BYTES}.")


def test_a_text_past_max_text_bytes_is_still_truncated_or_called_too_long(service, tokenizer):
    # So few tokens for so many bytes that no part within the limit has twice those that are kept.
    frontend, text = service(max_text_bytes=1), "".join(f"<|im_start|><think>{n % 7}" for n in range(3000))
    for side, kept in (("left", slice(-2000, None)), ("right", slice(2000))):
        body = {"prompt": text, "truncate_prompt_tokens": 2000, "truncation_side": side}
        assert as_batch_line(frontend, COMPLETIONS, body)[0] == 503
        assert list(frontend.backend.requests[0].prompt) == tokenizer.encode(text)[kept]
    for fields in ({}, {"truncate_prompt_tokens": 2**31 - 1}):
        message = as_batch_line(frontend, COMPLETIONS, {"prompt": text} | fields)[1]
        assert message.startswith("prompt is too long")
        assert "lower bound" in message


def test_a_template_is_stopped(service, monkeypatch):
    monkeypatch.setattr(time_limit, "CPU_SECONDS", 0.2)
    cubic = (
        "{% for a in messages %}{% for b in messages %}{% for c in messages if c.role == 'tool' %}"
        + "{% endfor %}" * 3
    )
    status, message = as_batch_line(service(chat_template=cubic), CHAT, {"messages": user("a") * 2000})
    assert status == 400
    assert "took more than 0.2 s" in message


def test_json_of_countless_parts_is_not_parsed_wherever_it_hides(client):
    countless = "[" + "[]," * (1 << 20) + "[]]"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "roll", "arguments": countless}}]}
    for body in ({"messages": [call]}, {"messages": user("a"), "structured_outputs": {"json": countless}}):
        assert "arrays and objects" in client.refusal(CHAT, body)["message"]
    assert (
        "more entries" in client.refusal(COMPLETIONS, {"prompt": "a", "logit_bias": [[]] * 99_999})["message"]
    )


@pytest.mark.parametrize(
    ("field", "hint"),
    [("id", " Did you mean custom_id?"), ("n_predict", " Did you mean max_tokens?"), ("colour", "")],
)
def test_an_unknown_field_gets_a_true_hint_or_none(service, client, field, hint):
    body, unknown = {"prompt": "a", field: 1}, f'Unknown field "{field}".'
    assert as_batch_line(service(), COMPLETIONS, body) == (400, unknown + hint)
    assert client.refusal(COMPLETIONS, body)["message"] == unknown + hint * (field != "id")


def test_an_error_says_which_of_several_prompts_it_is_about(client, llm):
    error = client.refusal(COMPLETIONS, {"prompt": ["a", "b", [5] * CONTEXT]})
    assert error["message"].startswith(f"prompt is too long: {CONTEXT} tokens.")
    assert error["message"].endswith("This is about prompt[2].")
    assert error["code"] == "context_length_exceeded"
    assert "input_ids[0]" in client.refusal("/generate", {"input_ids": [[], [5]]})["message"]
    with pytest.raises(RequestError, match=r"too long.*messages\[1\]"):
        llm.chat([user("a"), user("1" * CONTEXT)])


def test_no_field_exhausts_a_server():
    """The quick form of `python -m harness.size_fuzzer`, with smaller bodies and a lower cap."""
    with watched_server() as (url, root):
        outcomes = list(Fuzzer(url, root, 150 * MB, patience=2).fuzz(size=100_000, seed=0, share=0.3))
        long_text = Case("/tokenize", "prompt", json.dumps({"prompt": "1," * 750_000}).encode())
        with pytest.raises(AssertionError, match="a process grew"):
            Fuzzer(url, root, 10 * MB, patience=60).send(long_text)
    assert sum(outcome.status == 200 for outcome in outcomes) > len(outcomes) / 8
