"""Keys, limits, logs, and clients that leave."""

import http.client
import json
import socket
from contextlib import closing, contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from harness.servers import wait_for
from sameseed.core.tokens.tokenizer import Tokenizer
from tests.api.client import CHAT, COMPLETIONS, user
from tests.api.conftest import also_on_ray, only_on_ray
from tests.api.tiny.conftest import CONTEXT, KEY
from tests.support.models import END


@contextmanager
def raw_post(client, body, length=None, headers=""):
    address = urlsplit(client.url)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n{headers}"
    with socket.create_connection((address.hostname, address.port), timeout=120) as connection:
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
        yield connection


def nested(depth):
    """A body with `depth` levels. The brackets and quotes in its strings must not count."""
    return {
        "prompt": '\\"[[{{' * 40,
        "max_tokens": 1,
        "metadata": json.loads("[" * (depth - 1) + "]" * (depth - 1)),
    }


@also_on_ray
def test_only_the_health_routes_are_open(client):
    paths = client.json("/openapi.json")["paths"]
    stranger = replace(client, key=None)
    statuses = {
        path: stranger.request(path.replace("{name}", "other"), {} if "post" in methods else None).status
        for path, methods in (paths | {"/openapi.json": {}}).items()
    }
    open_paths = {"/health", "/ready", "/health_generate", "/v2/health/live", "/v2/health/ready"}
    assert statuses == {path: 200 if path in open_paths else 401 for path in statuses}
    assert replace(client, key=KEY + "é").refusal("/v1/models", None, 401)["code"] == "invalid_api_key"
    assert replace(client, key="second-secret-key").request("/v1/models").status == 200


@pytest.mark.parametrize(
    ("within", "past"),
    [
        (nested(64), nested(65)),
        ({"stop": ["x"] * 64}, {"stop": ["x"] * 65}),
        ({"stop": "é" * 512}, {"stop": "é" * 513}),
        ({"bad_words": ["x"] * 4096}, {"bad_words": ["x"] * 4097}),
        ({"bad_words": ["x" * 1024]}, {"bad_words": ["x" * 1025]}),
        ({"prompt": ["a"] * 8, "n": 128}, {"prompt": ["a"] * 1025}),
    ],
    ids=["depth", "stops", "stop bytes", "bad words", "bad word bytes", "sequences"],
)
def test_each_limit_holds_exactly(client, within, past):
    base = {"prompt": "Hello", "max_tokens": 1}
    assert client.json(COMPLETIONS, base | within)["choices"]
    client.refusal(COMPLETIONS, base | past)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"\xff": 1}', b'{"logit_bias":' + b"[" * 200_000],
    ids=range(6),
)
def test_a_body_that_is_not_a_json_object(client, body):
    client.refusal(COMPLETIONS, body)


@also_on_ray
def test_a_body_is_json_whatever_its_content_type(client):
    body = b'\xef\xbb\xbf{"prompt": "Hello"}'
    assert client.request(COMPLETIONS, body, {"content-type": "text/plain"}).status == 200


@also_on_ray
def test_a_body_that_is_too_large_is_refused_before_it_is_sent(client):
    with raw_post(client, b"{", length=(16 << 20) + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_undeclared_length_is_refused_once_it_is_too_large(client):
    connection = http.client.HTTPConnection(urlsplit(client.url).netloc, timeout=120)
    chunks = iter([b'{"prompt": "Hello"}', b" " * (16 << 20)])
    with closing(connection):
        connection.request("POST", COMPLETIONS, chunks, {"authorization": f"Bearer {KEY}"})
        assert connection.getresponse().status == 413


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that the local server tokenizes."""
    lengths, encode = [], Tokenizer._encoding

    def record(self, text, add_special_tokens):
        lengths.append(len(text))
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "_encoding", record)
    return lengths


@pytest.mark.parametrize(("words", "messages"), [(800_000, 1), (3_500, 1), (1, 3_000)])
def test_a_hopeless_prompt_is_not_read_to_its_end(client, tokenized, words, messages):
    message = client.refusal(CHAT, {"messages": user("The cat sat. " * words) * messages})["message"]
    assert message.startswith("prompt is too long: ")
    assert f"maximum context length is {CONTEXT} tokens. That is a lower bound" in message
    # Only the middle one is too close to the limit to be refused by its length alone.
    assert len(tokenized) == (words == 3_500)
    assert sum(tokenized) < len("The cat sat. ") * words


def test_a_huge_text_is_truncated_as_if_it_were_read_whole(client, tokenizer, tokenized):
    text = " ".join(f"The cat {number} sat." for number in range(2_000))
    ids = tokenizer.encode(text)
    for side, kept in (("left", ids[-50:]), ("right", ids[:50])):
        result = client.complete(text, max_tokens=1, truncate_prompt_tokens=50, truncation_side=side)
        assert result.details["prompt_token_ids"] == kept
    assert max(tokenized) < len(text) / 2


def test_a_body_of_countless_parts_is_not_parsed(client):
    assert "arrays and objects" in client.refusal(COMPLETIONS, {"prompt": [[1]] * 300_000})["message"]
    assert "strings" in client.refusal(COMPLETIONS, {"prompt": "a", "bad_words": ["a"] * 300_000})["message"]
    assert "256 fields" in client.refusal(COMPLETIONS, dict.fromkeys(map(str, range(300)), 1))["message"]


@also_on_ray
def test_a_reply_is_capped(client):
    body = {
        "messages": user("Hello"),
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
        "n": 4,
        "max_tokens": 400,
    }
    assert client.refusal(CHAT, body, 413)["code"] == "reply_too_large"
    streamed = client.request(CHAT, body | {"stream": True})
    assert streamed.events[-1]["error"]["code"] == "reply_too_large"
    assert "[DONE]" not in streamed.text


def test_an_unstreamed_reply_is_capped_before_all_of_it_is_generated(client, server):
    body = {"prompt": "a", "logit_bias": {END: -100}, "logprobs": 20, "n": 128, "max_tokens": 400}
    before = server.engine.stats().reply_tokens
    assert client.refusal(COMPLETIONS, body, 413)["code"] == "reply_too_large"
    wait_for(lambda: server.engine.idle)
    assert 0 < server.engine.stats().reply_tokens - before < 128 * 400


@only_on_ray
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_slots(client, server, stream):
    # Left running, these would hold every slot for far longer than the next request's timeout.
    body = {"prompt": ["a"] * 8, "n": 128, "max_tokens": CONTEXT, "ignore_eos": True, "stream": stream}
    left_before = server.log.count('"status": 499')
    unwatched = "x-request-disconnect-disabled: ?1\r\n"  # Serve itself would cancel the request otherwise
    with raw_post(client, json.dumps(body).encode(), headers=unwatched) as connection:
        if stream:
            assert connection.recv(12) == b"HTTP/1.1 200"
        else:
            client.json("/tokenize", {"prompt": "By now the other request has arrived."})
    wait_for(lambda: server.log.count('"status": 499') > left_before)
    assert client.complete(max_tokens=1).token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_local_engine(client, server, stream):
    body = {"prompt": "a", "n": 16, "max_tokens": CONTEXT, "ignore_eos": True, "stream": stream}
    body["stream_interval"] = CONTEXT  # so that max_reply_bytes does not end it first
    stats = server.engine.stats
    before = stats().reply_tokens
    with raw_post(client, json.dumps(body).encode()):
        wait_for(lambda: stats().reply_tokens > before, pause=0.001)
    wait_for(lambda: server.engine.idle)
    assert stats().reply_tokens - before < 16 * (CONTEXT - 1)


def test_a_fault_is_a_500_whose_log_entry_does_not_quote_the_prompt(client, caplog, monkeypatch):
    def fail(self, text, add_special_tokens):
        raise ValueError(text)

    monkeypatch.setattr(Tokenizer, "encode", fail)
    response = client.request(COMPLETIONS, {"prompt": "confidential words"})
    assert response.status == 500
    assert f"request {response.headers['x-sameseed-request-id']} raised ValueError" in caplog.text
    assert "confidential" not in caplog.text + response.text


@also_on_ray
def test_unknown_routes_answer_in_json(client):
    assert client.refusal("/v1/embeddings", {}, 404)["type"] == "not_found_error"
    client.refusal(COMPLETIONS, None, 405)
