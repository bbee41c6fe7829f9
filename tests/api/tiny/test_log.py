"""A request's line in the log. The server on Ray writes JSON; the local one's records are formatted here."""

import json
import logging
import re
import time

import pytest

from harness.servers import wait_for
from sameseed.core.logs import formatter
from sameseed.core.messages import Request
from tests.api.client import COMPLETIONS
from tests.api.conftest import also_on_ray, only_on_ray
from tests.api.tiny.conftest import NAME
from tests.support.engines import load

BODY = {"prompt": "confidential words " * 4, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
# Quotes, a terminal's escape, another field, a format, and the marks that Ray acts on.
AWKWARD = 'a" seed=1 \x85\x9b2J %s {0} :info_message:info_message:forged __ray_tqdm_magic_token__'


@pytest.fixture
def line_of(server, caplog):
    caplog.set_level(logging.INFO, "sameseed")

    def lines(log_format):
        if hasattr(server, "log"):
            return server.log.split("\n")[:-1]
        return [formatter(log_format).format(record) for record in caplog.records]

    def line_of(response, log_format="json"):
        request_id = response.headers["x-sameseed-request-id"]
        (line,) = wait_for(lambda: [each for each in lines(log_format) if request_id in each], 30)
        return json.loads(line) if log_format == "json" else line

    return line_of


@also_on_ray
def test_a_line_describes_the_request_and_holds_no_prompt_or_key(client, line_of):
    client.request(COMPLETIONS, BODY)  # to fill the cache
    headers = {
        "authorization": "Bearer second-secret-key",
        "x-request-id": "theirs",
        "traceparent": TRACEPARENT,
    }
    response = client.request(COMPLETIONS, BODY | {"model": "other", "seed": 7}, headers)
    line, usage = line_of(response), response.json["usage"]
    assert 0 <= line.pop("queue_seconds") <= line.pop("first_token_seconds") <= line.pop("seconds")
    assert re.fullmatch(r"[\d-]{10}T[\d:.]{12}\+00:00", line.pop("time"))
    assert line == {
        "level": "INFO",
        "message": "request",
        "request_id": response.json["id"].split("-")[1],
        "route": f"POST {COMPLETIONS}",
        "status": 200,
        "model": "other",
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": (usage["prompt_tokens"] - 1) // 16 * 16,
        "reply_tokens": 8,
        "finish_reason": "length",
        "seed": 7,
        "fingerprint": response.json["system_fingerprint"],
        "resumptions": 0,
        "api_key": 2,
        "client_request_id": "theirs",
        "traceparent": TRACEPARENT,
    }


def test_the_logged_seeds_replay_each_prompt_of_an_unseeded_request(client, line_of):
    body = BODY | {"prompt": ["one", "two"], "n": 2, "watermarking": False}
    response = client.request(COMPLETIONS, body)
    replayed = [
        choice["token_ids"]
        for prompt, seed in zip(body["prompt"], line_of(response)["seeds"].split(","), strict=True)
        for choice in client.json(COMPLETIONS, body | {"prompt": prompt, "seed": int(seed)})["choices"]
    ]
    assert replayed == [choice["token_ids"] for choice in response.json["choices"]]


@also_on_ray
def test_an_unstreamed_reply_has_the_time_of_its_first_token_not_its_last(client, line_of):
    line = line_of(client.request(COMPLETIONS, BODY | {"max_tokens": 300}))
    assert line["first_token_seconds"] < line["seconds"]


def test_the_queue_time_ends_when_a_slot_is_free(tiny_model):
    engine = load(tiny_model, max_slots=1)
    first, second = (engine.prepare(Request(id=name, prompt=(1,), seed=0, max_tokens=3)) for name in "ab")
    engine.submit(first)
    engine.submit(second)
    engine.step()
    started_at, slot_taken_at = first.started_at, time.monotonic()
    assert second.started_at is None
    while not engine.idle:
        engine.step()
    assert first.started_at == started_at < slot_taken_at < second.started_at


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "stream": True}),
        ("/v1/responses", {"input": "Hi"}),
        ("/generate", {"text": "Hi"}),
        (f"/v2/models/{NAME}/generate_stream", {"text_input": "Hi"}),
    ],
)
def test_every_dialect_is_logged_alike(client, line_of, path, body):
    line = line_of(client.request(path, body | {"seed": 3, "max_tokens": 5, "ignore_eos": True}))
    assert [line[name] for name in ("route", "model", "seed", "reply_tokens")] == [f"POST {path}", NAME, 3, 5]


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (BODY, {"authorization": "Bearer confidential"}, {"status": 401, "error_code": "invalid_api_key"}),
        (BODY | {"confidential": 1}, {}, {"status": 400, "api_key": 1}),
    ],
)
def test_a_refusal_is_logged_without_the_clients_words(client, line_of, body, headers, expected):
    line = line_of(client.request(COMPLETIONS, body, headers))
    assert line.keys() - expected.keys() == {"time", "level", "message", "request_id", "route", "seconds"}
    assert line.items() >= expected.items()


@also_on_ray
def test_a_clients_text_stays_text_and_is_cut_short(client, line_of):
    headers = {"traceparent": AWKWARD, "x-request-id": "x" * 5000}
    line = line_of(client.request("/a%0Ab%22", headers=headers))
    assert line["traceparent"] == AWKWARD
    assert (line["route"], line["client_request_id"]) == ('GET /a\nb"', "x" * 200 + "...")


def test_a_text_line_has_the_same_fields_on_one_printable_line(client, line_of):
    response = client.request(COMPLETIONS, BODY, {"traceparent": AWKWARD})
    text, fields = line_of(response, "text"), line_of(response)
    opening = f'INFO request {fields["request_id"]} "POST {COMPLETIONS}": 200 in {fields["seconds"]:.3f} s'
    pairs = re.findall(r' (\w+)=("(?:\\.|[^"\\])*"|\S+)', text.split(opening)[1])
    assert {name: json.loads(value) for name, value in pairs} == dict(list(fields.items())[7:])
    assert text.isprintable()


@only_on_ray
def test_the_servers_other_lines_are_flat_json_too_and_none_has_a_secret(client, server, line_of):
    line_of(client.request(COMPLETIONS, BODY | {"temperature": 0}))  # which also draws a warning
    for words in ("Fetching", "Ready in", "Serving", "Greedy replies"):
        line = next(line for line in server.log.split("\n") if words in line)
        assert json.loads(line).keys() == {"time", "level", "message"}
    assert "confidential" not in server.log
    assert "secret-key" not in server.log
