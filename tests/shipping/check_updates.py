"""Run by .ci/shipping. One server goes through each kind of update, with requests running throughout."""

import http.client
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from harness.clients import Call, status
from harness.servers import COMMAND, START_SECONDS, serve, survivors, wait_for
from harness.updates import deploy, with_unloadable_weights
from sameseed import LLM

REPLY = {"max_tokens": 24, "ignore_eos": True, "seed": 1}
SETTINGS = {"threads": 1, "drain_timeout": 120}


@pytest.fixture(scope="module")
def server(tiny_model, faults):
    with serve(tiny_model, environment=faults.environment, **SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return Call(server, **REPLY).choices()


@pytest.fixture(scope="module")
def unloadable(tiny_model, tmp_path_factory):
    return with_unloadable_weights(tiny_model, tmp_path_factory.mktemp("unloadable") / "model")


@pytest.fixture
def template(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    return path


def fingerprint(call):
    return call.wait().events[0]["system_fingerprint"]


@contextmanager
def traffic(server, faults, expected):
    """Every reply must be right. Yields the fingerprints seen so far."""
    over, deadline, fingerprints = threading.Event(), time.monotonic() + START_SECONDS, set()

    def client(stream):
        while not over.is_set() and time.monotonic() < deadline:
            call = Call(server, **REPLY, stream=stream, cache_salt=faults.salt("slow"))
            assert call.choices() == expected
            fingerprints.add(fingerprint(call))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, stream) for stream in (True, False) * 2]
        try:
            wait_for(lambda: fingerprints or any(each.done() for each in clients))
            yield fingerprints
        finally:
            over.set()
    for each in clients:
        each.result()


@pytest.mark.parametrize("broken", ["engine", "ingress"])
def test_if_half_of_the_new_version_cannot_load_the_old_one_serves_on(
    server, faults, expected, tiny_model, unloadable, broken
):
    change = {"engine": {"model": unloadable}, "ingress": {"model": tiny_model, "chat_template": "{% if"}}
    with traffic(server, faults, expected) as fingerprints:
        assert deploy(server.cluster(), **SETTINGS, **change[broken]) == "DEPLOY_FAILED"
        time.sleep(3)  # for the half that did load to take over, if it wrongly would
        assert status(server, "/ready") == 200
    assert len(fingerprints) == 1


def test_a_command_whose_update_fails_leaves_the_old_version_serving(server, faults, expected, unloadable):
    cluster = server.cluster()
    command = [*COMMAND, "serve", unloadable, "--ray-address", cluster.address, "--port", str(cluster.port)]
    with traffic(server, faults, expected) as fingerprints:
        ended = subprocess.run(command, env=cluster.environment, capture_output=True, timeout=START_SECONDS)
        assert (ended.returncode, b"keep serving" in ended.stderr) == (2, True)
        assert Call(server, **REPLY).choices() == expected
    assert len(fingerprints) == 1


@contextmanager
def slow_upload(server, body):
    """Sends a request but for its last byte. Yields a function that sends that, and returns the response."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=START_SECONDS)
    data = json.dumps(body).encode()
    connection.request("POST", "/v1/completions", data[:-1], {"content-length": str(len(data))})

    def finish():
        connection.send(data[-1:])
        return json.load(connection.getresponse())

    try:
        yield finish
    finally:
        connection.close()


def test_a_good_update_loses_and_changes_no_reply(server, faults, expected, tiny_model):
    """`reasoning_share` changes the planning digest and the fingerprint, but no text completion."""
    held = Call(server, **REPLY, stream=True, cache_salt=(salt := faults.salt("held"))).begun()
    with (
        traffic(server, faults, expected) as fingerprints,
        ThreadPoolExecutor(1) as pool,
        slow_upload(server, REPLY | {"prompt": "Hello"}) as finish_upload,
    ):
        update = pool.submit(deploy, server.cluster(), model=tiny_model, **SETTINGS, reasoning_share=0.5)
        wait_for(lambda: len(fingerprints) == 2, START_SECONDS)
        late = finish_upload()  # it is on the old ingress, which has no engine now
        faults.release(salt)
        assert update.result() == "RUNNING"
    assert (held.choices(), late["choices"][0]["text"]) == (expected, expected[0]["text"])
    assert {fingerprint(held), late["system_fingerprint"]} == fingerprints


def test_a_rollback_whose_ingress_no_longer_loads_leaves_the_newer_version_serving(
    server, faults, expected, tiny_model, template
):
    earlier = SETTINGS | {"model": tiny_model, "chat_template": str(template)}
    assert deploy(server.cluster(), **earlier) == "RUNNING"
    assert deploy(server.cluster(), **earlier, reasoning_share=0.7) == "RUNNING"
    template.write_text("{% if")
    with traffic(server, faults, expected) as fingerprints:
        assert deploy(server.cluster(), **earlier) == "DEPLOY_FAILED"
        time.sleep(15)  # for the engine to load and take over, if it wrongly would
        assert status(server, "/ready") == 200
    assert len(fingerprints) == 1


def test_expect_fingerprint_holds_back_an_edited_template(server, tiny_model, template):
    def prompt_tokens():
        body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        return httpx2.post(f"{server.url}/v1/chat/completions", json=body).json()["usage"]["prompt_tokens"]

    settings = SETTINGS | {"model": tiny_model, "chat_template": str(template)}
    settings["expect_fingerprint"] = LLM(tiny_model, chat_template=str(template)).system_fingerprint
    assert deploy(server.cluster(), **settings) == "RUNNING"
    before = prompt_tokens()
    template.write_text(template.read_text() + " and a few more words")
    assert deploy(server.cluster(), **settings, max_queue=100) == "DEPLOY_FAILED"
    assert prompt_tokens() == before


def test_with_no_surge_the_old_engine_leaves_first_and_requests_wait(server, faults, expected, tiny_model):
    (old,) = server.replicas("EngineReplica")
    settings = SETTINGS | {"reasoning_share": 0.6, "max_surge_percent": 0}
    with traffic(server, faults, expected) as fingerprints, ThreadPoolExecutor(1) as pool:
        update = pool.submit(deploy, server.cluster(), model=tiny_model, **settings)
        wait_for(lambda: not survivors([old]), START_SECONDS)
        assert (status(server, "/ready"), len(fingerprints)) == (503, 1)
        assert update.result() == "RUNNING"
        wait_for(lambda: len(fingerprints) == 2)


def test_a_command_that_was_replaced_by_another_leaves_the_application_to_it(server, expected, tiny_model):
    cluster = server.cluster()
    with (
        serve(tiny_model, cluster=cluster, **SETTINGS) as first,
        serve(tiny_model, cluster=cluster, **SETTINGS),
    ):
        first.process.terminate()
        assert first.process.wait(60) == 0
        assert Call(server, **REPLY).choices() == expected
    assert status(server, "/health") == 404
