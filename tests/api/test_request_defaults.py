"""`request_defaults` stands between the request and the model's own defaults, at every way in."""

import asyncio
import datetime
import json
import re

import pytest

from harness.checkpoints import tiny_checkpoint
from harness.local_server import serve_locally
from sameseed import LLM
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments.preflight import check_model
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.service.service import Service
from sameseed.local_backend import LocalBackend
from tests.api.client import CHAT, COMPLETIONS, Client, user
from tests.support.models import agent_tokenizer

DEFAULTS = {"max_tokens": 20, "seed": 7, "temperature": 1.5, "ignore_eos": True, "logit_bias": {70: 3}}
TEMPLATE = "{{ mood }} {{ style }} {{ enable_thinking }} {{ reasoning_effort }} {{ messages[0].content }}"
DIGITS, YES = {"regex": "[0-9]{5}"}, {"const": "yes"}
TRITON = "/v2/models/ensemble/generate"

# For each route: a body with only a prompt, its own name for max_tokens, and where its reply's ids are.
ROUTES = {
    CHAT: ({"messages": user("Hi")}, "max_completion_tokens", lambda body: body["choices"][0]["token_ids"]),
    COMPLETIONS: ({"prompt": "Hi"}, "max_tokens", lambda body: body["choices"][0]["token_ids"]),
    "/v1/responses": ({"input": "Hi"}, "max_output_tokens", lambda body: body["token_ids"]),
    "/v1/messages": ({"messages": user("Hi")}, "max_tokens", lambda body: body["token_ids"]),
    "/generate": ({"text": "Hi"}, "max_new_tokens", lambda body: body["output_ids"]),
    TRITON: ({"text_input": "Hi"}, "sampling_param_max_tokens", lambda body: body["token_ids"]),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("defaults"), tokenizer=agent_tokenizer())
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.1, "top_k": 30}))
    return str(folder)


@pytest.fixture(scope="module")
def plain(model):
    with serve_locally(model) as server:
        yield server


@pytest.fixture(scope="module")
def local_server(model):
    with serve_locally(model, request_defaults=DEFAULTS) as server:
        yield server


@pytest.fixture
def service_with(model, plain):
    def service_with(defaults, **settings):
        settings = make_settings(model=model, request_defaults=defaults, **settings)
        return Service(ServedModel(settings, open_checkpoint(model)), LocalBackend(plain.engine))

    return service_with


def ids(server, path, **fields):
    body, _, ids_in = ROUTES[path]
    return ids_in(Client(server.url).json(path, body | {"return_token_ids": True} | fields))


def batch_line(service, path, **fields):
    answered = asyncio.run(service.answer(path, json.dumps(ROUTES[path][0] | fields).encode()))
    assert answered.status == 200, answered.body
    return json.loads(answered.body)


@pytest.mark.parametrize("path", ROUTES)
def test_a_default_acts_as_if_the_request_had_it(server, plain, path):
    expected = ids(plain, path, **DEFAULTS)
    assert len(expected) == 20
    assert ids(server, path) == ids(server, path, seed=None, max_tokens=None) == expected


@pytest.mark.parametrize("path", ROUTES)
def test_the_request_beats_it_in_any_spelling_and_with_an_empty_value(server, plain, path):
    own = {ROUTES[path][1]: 9, "seed": 0, "logit_bias": {}}
    assert ids(server, path, **own) == ids(plain, path, **own, temperature=1.5, ignore_eos=True)


def test_it_beats_the_models_default_and_leaves_the_others(server, plain):
    def with_sampling(**fields):
        return ids(plain, COMPLETIONS, **DEFAULTS | fields)

    assert ids(server, COMPLETIONS) == with_sampling(top_k=30)
    assert ids(server, COMPLETIONS) not in (with_sampling(temperature=None), with_sampling(top_k=0))


def test_batch_lines_and_llm_get_it_too(server, model, service_with):
    llm = LLM(model, request_defaults=DEFAULTS)
    assert llm.generate("Hi")[0].token_ids == ids(server, COMPLETIONS)
    assert llm.chat(user("Hi"), seed=8)[0].token_ids == ids(server, CHAT, seed=8)
    assert batch_line(service_with(DEFAULTS), "/generate")["output_ids"] == ids(server, "/generate")


def test_any_format_in_the_request_replaces_the_default_one(service_with):
    service = service_with({"structured_outputs": DIGITS, "seed": 1, "max_tokens": 12})

    def text(**fields):
        return batch_line(service, COMPLETIONS, **fields)["choices"][0]["text"]

    assert re.fullmatch(DIGITS["regex"], text())
    assert not re.fullmatch(DIGITS["regex"], text(response_format={"type": "text"}))
    assert text(response_format={"type": "json_schema", "json_schema": {"schema": YES}}) == '"yes"'
    assert batch_line(service, "/generate", regex="no")["text"] == "no"
    response = batch_line(
        service,
        "/v1/responses",
        text={"format": {"type": "json_schema", "schema": YES}},
        reasoning_max_tokens=0,
    )
    assert response["output"][-1]["content"][0]["text"] == '"yes"'


def test_a_default_min_tokens_yields_to_the_requests_max_tokens(service_with):
    reply = batch_line(service_with({"min_tokens": 10}), COMPLETIONS, max_tokens=3)
    assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    ("defaults", "own", "prompt"),
    [
        ({"chat_template_kwargs": {"mood": "a", "style": "b"}}, {}, "a b   Hi"),
        (
            {"chat_template_kwargs": {"mood": "a", "style": "b"}},
            {"chat_template_kwargs": {"style": "c"}},
            "a c   Hi",
        ),
        ({"reasoning_effort": "none"}, {}, "  False none Hi"),
        ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": True}}, "  True  Hi"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "low"}, "  True low Hi"),
    ],
)
def test_the_template_sees_the_defaults_under_the_requests_own(service_with, defaults, own, prompt):
    service = service_with(defaults | {"max_tokens": 1, "return_token_ids": True}, chat_template=TEMPLATE)
    assert service.model.tokenizer.decode(batch_line(service, CHAT, **own)["prompt_token_ids"]) == prompt
    batch_line(service, COMPLETIONS)  # which has no template, and is not troubled by its fields


def test_tokenize_renders_the_chat_that_would_be_answered(model):
    defaults = {"chat_template_kwargs": {"mood": "calm"}}
    with serve_locally(model, chat_template=TEMPLATE, request_defaults=defaults) as server:
        client = Client(server.url)
        tokens = client.json("/tokenize", {"messages": user("Hi")})["tokens"]
        assert client.json("/detokenize", {"tokens": tokens})["prompt"].startswith("calm")


@pytest.mark.parametrize(
    ("defaults", "reason"),
    [
        ({"temprature": 1}, "'temprature' is not a field .* Did you mean temperature"),
        ({"max_new_tokens": 1}, "Did you mean max_tokens"),
        ({"stream": True}, "'stream' is not a field that can have a default"),
        ({"n": 2}, "n cannot have a default"),
        ({"temperature": -1}, "temperature: Expected `float` >= 0"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"stop": datetime.date(2026, 1, 1)}, "type date"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "one setting, and have two values"),
    ],
    ids=str,
)
def test_a_wrong_name_or_value_is_refused_before_the_model_is_fetched(defaults, reason):
    settings = make_settings(model="/absent", request_defaults=defaults, unknown_fields="warn")
    with pytest.raises(SetupError, match=f"^request_defaults: .*{reason}"):
        check_model(settings, weights=False)


@pytest.mark.parametrize(
    "defaults",
    [
        {"max_tokens": 0},
        {"max_tokens": 2, "min_tokens": 3},
        {"seed": 2**64},
        {"stop_token_ids": [10**6]},
        {"logit_bias": {10**6: 1}},
        {"logit_bias_preset": "absent"},
        {"watermarking": True},
        {"structured_outputs": {"regex": "("}},
        {"chat_template_kwargs": {"messages": []}},
    ],
    ids=str,
)
def test_a_default_that_the_model_would_refuse_stops_the_start(service_with, defaults):
    with pytest.raises(SetupError, match=f"^request_defaults: .*{list(defaults)[-1]}"):
        service_with(defaults)
