"""One real server, which speculates and marks, gives the released replies on every route."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from harness.servers import free_port, serve, wait_for
from tests.released.cases import CASES, CHAT_CASES, MARKED, MARKED_REPEATS, PLAIN, PROMPT
from tests.released.doors import DOORS, TRITON
from tests.released.models import CONTEXT
from tests.released.record import NAMES, RELEASED, SERVE_CONFIG, assert_released

pytestmark = pytest.mark.released

SLOTS, QUEUE = 8, 4


@pytest.fixture(scope="module")
def server(models, key_file):
    with serve(
        models / "qwen3",
        device="cpu",
        threads=1,
        speculate=3,
        watermark_key_file=key_file,
        watermark_algorithm="dual_key_gumbel",
        watermark_detect_route=True,
        max_model_len=CONTEXT,
        kv_cache_tokens=CONTEXT,
        max_slots=SLOTS,
        max_queue=QUEUE,
        metrics_port=free_port(),
        environment={"RAY_metrics_report_interval_ms": "500"},
    ) as running:
        yield running


def send(server, path, body=None):
    return urllib.request.urlopen(server.url + path, body and json.dumps(body).encode(), timeout=120)


def fetch(server, path, body=None):
    with send(server, path, body) as reply:
        return json.load(reply)


def stream(server, path, body):
    with send(server, f"{path}_stream" if path == TRITON else path, body | {"stream": True}) as reply:
        return [json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: {")]


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", DOORS)
def test_each_route_gives_the_released_replies(server, path, is_streamed):
    door = DOORS[path]
    cases = CASES | (CHAT_CASES if door.prompt_kind == "chat" else {})
    asked = {
        name: case.fields | {"watermarking": False} for name, case in cases.items() if name not in door.lacks
    }
    asked |= {
        "marked/dual_key_gumbel": MARKED.fields,
        "marked_repeats/dual_key_gumbel": MARKED_REPEATS.fields,
    }

    def ask(fields):
        body = door.body(fields | {"return_token_ids": True})
        return door.read(stream(server, path, body) if is_streamed else [fetch(server, path, body)])

    with ThreadPoolExecutor(QUEUE) as pool:
        for name, choices in zip(asked, pool.map(ask, asked.values()), strict=True):
            assert_released(f"qwen3/{door.prompt_kind}/{name}", choices)


def test_those_replies_hold_accepted_and_rejected_drafts(server):
    usage = fetch(server, "/v1/completions", MARKED_REPEATS.fields | {"prompt": PROMPT})["usage"]
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] > 0
    assert usage["completion_tokens_details"]["rejected_prediction_tokens"] > 0


def test_every_released_route_answers(server):
    name = fetch(server, "/v1/models")["data"][0]["id"]
    for path in NAMES["get"]:
        assert fetch(server, path.format(name=name)), path
    tokens = fetch(server, "/tokenize", {"prompt": PROMPT})["tokens"]
    assert fetch(server, "/detokenize", {"tokens": tokens})["prompt"] == PROMPT
    (marked,) = RELEASED["qwen3/generate/marked/dual_key_gumbel"]
    assert fetch(server, "/v1/watermark/detect", {"token_ids": marked["ids"]})["is_watermarked"]


def test_the_deployments_that_a_released_config_names_are_running(server):
    for deployment in SERVE_CONFIG["applications"][0]["deployments"]:
        assert server.replicas(deployment["name"]), deployment


def test_every_released_metric_is_exported(server):
    """A counter shows only once it is above zero, so this hits both caches, preempts and overloads."""
    long_bias = {str(token): 0.123456789012345 for token in range(256)}
    body = PLAIN | {"prompt": PROMPT, "logit_bias": long_bias, "ignore_eos": True}
    for _ in range(2):
        fetch(server, "/v1/completions", body | {"n": 8, "max_tokens": 100})
    endless = body | {"n": 128, "max_tokens": 400, "stream": True}
    with ExitStack() as streams:
        for _ in range(SLOTS + QUEUE + 2):
            with suppress(urllib.error.HTTPError):  # the 429, once the queue is full
                streams.enter_context(send(server, "/v1/completions", endless))

    released = {f"ray_sameseed_{name}" for name in NAMES["metrics"]}

    def missing():
        return released - {name for name, _, _ in server.metrics()}

    try:
        wait_for(lambda: not missing(), seconds=30)
    finally:
        assert not missing()
