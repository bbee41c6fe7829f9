"""A real server with one engine, two slots and a queue of two. The last test kills that server."""

import os
import select
import socket
from pathlib import Path

import pytest

from harness.checkpoints import tiny_checkpoint
from harness.clients import Call, status
from harness.servers import free_port, serve, survivors, wait_for

SHORT = {"max_tokens": 20, "ignore_eos": True, "seed": 1}
LONG = SHORT | {"max_tokens": 16_000}  # with slow steps, longer than any test waits
PROXY_VARIABLES = ("https_proxy", "http_proxy", "HTTPS_PROXY", "HTTP_PROXY")
HOLDINGS = ("num_requests_running", "num_requests_waiting", "pages_used", "bias_rows_used")


@pytest.fixture(scope="module")
def http_proxy():
    """A company's proxy, as far as the cluster may know. It answers nobody."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture(scope="module")
def server(tmp_path_factory, faults, http_proxy):
    proxies = dict.fromkeys(PROXY_VARIABLES, f"http://127.0.0.1:{http_proxy.getsockname()[1]}")
    with serve(
        tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=16_384),
        environment=faults.environment | proxies | {"no_proxy": "", "NO_PROXY": ""},
        threads=1,
        max_slots=2,
        max_queue=2,
        metrics_port=free_port(),
    ) as server:
        yield server


def holdings(server):
    return [server.metric(name) for name in HOLDINGS]


def test_a_request_with_many_choices_keeps_no_other_from_a_slot_or_the_queue(server, faults):
    salt = faults.salt("slow")
    many = Call(server, **LONG, n=8, stream=True, cache_salt=salt).begun()
    calls = [Call(server, **SHORT | {"max_tokens": 2}) for _ in range(3)]
    assert [call.wait().status for call in calls] == [200] * 3
    assert not many.done
    many.leave()
    wait_for(lambda: not any(holdings(server)))


@pytest.mark.parametrize("stream", [True, False])
def test_the_excess_gets_a_429_and_the_rest_finish(server, faults, stream):
    salt = faults.salt("held")
    calls = [Call(server, **SHORT, stream=stream, cache_salt=salt) for _ in range(10)]
    refused = wait_for(lambda: len(done := [call for call in calls if call.done]) >= 6 and done)
    assert [(call.status, call.headers["retry-after"]) for call in refused] == [(429, "1")] * 6
    assert status(server, "/ready") == 200
    faults.release(salt)
    admitted = [call.choices() for call in calls if call not in refused]
    assert admitted == [Call(server, **SHORT).choices()] * 4


@pytest.mark.parametrize(
    ("stream", "headers"), [(True, {}), (False, {}), (False, {"x-request-disconnect-disabled": "?1"})]
)
def test_clients_that_leave_release_everything(server, faults, stream, headers):
    def call(fault):
        salt = faults.salt(fault)
        call = Call(server, headers=headers, **LONG, stream=stream, logit_bias={"5": 1}, cache_salt=salt)
        wait_for(lambda: faults.replicas(salt))
        return call

    in_mid_reply, before_the_first_token, queued = call("slow"), call("late"), call("slow")
    wait_for(lambda: holdings(server)[:2] == [2, 1])
    for each in (queued, before_the_first_token, in_mid_reply):
        each.leave()
    wait_for(lambda: not any(holdings(server)))
    assert all(call.choices() for call in [Call(server, **SHORT) for _ in range(4)])


def test_a_client_that_does_not_read_holds_up_nobody(server):
    body = SHORT | {"n": 2, "max_tokens": 1000, "logprobs": 20, "stream": True}
    earlier = Call(server, **SHORT).wait()  # the log lags, so wait until it has every earlier request
    wait_for(lambda: earlier.headers["x-sameseed-request-id"] in server.log)
    lines_before = server.log.count("INFO request")
    idler = Call(server, read=False, **body)  # over a megabyte, to a socket with a small buffer
    assert Call(server, **SHORT).choices()
    wait_for(lambda: server.log.count("INFO request") >= lines_before + 2 and not any(holdings(server)))
    assert [len(choice["ids"]) for choice in idler.read().choices()] == [1000, 1000]


def test_when_the_ingress_dies_the_client_can_continue_by_itself(server, faults):
    body = SHORT | {"stream": True, "repetition_penalty": 1.3}
    (unbroken,) = Call(server, **body).choices()
    call = Call(server, **body, cache_salt=faults.salt("held")).begun()
    server.replicas("Ingress")[0].kill()
    (cut,) = call.choices()
    assert cut["finish"] is None
    wait_for(lambda: status(server, "/ready") == 200)
    (rest,) = Call(server, **body, completion_token_ids=cut["ids"]).choices()
    assert (cut["ids"] + rest["ids"], cut["text"] + rest["text"]) == (unbroken["ids"], unbroken["text"])
    wait_for(lambda: not any(holdings(server)))


def test_a_reply_is_not_continued_under_another_fingerprint(server, faults):
    call = Call(server, **LONG, stream=True, cache_salt=faults.salt("held")).begun()
    (faults.folder / "other-fingerprint").touch()
    server.replicas("EngineReplica")[0].kill()
    assert (status(server, "/ready"), status(server, "/health")) == (503, 200)
    assert call.wait().error["code"] == "fingerprint_changed"
    assert Call(server, **SHORT).wait().events[0]["system_fingerprint"].endswith("-other")


def test_no_call_within_the_cluster_goes_to_the_proxy_that_engines_keep_for_the_hub(server, http_proxy):
    assert Call(server, **SHORT).choices()
    assert select.select([http_proxy], [], [], 0)[0] == []  # no connection waits to be accepted
    assert set(PROXY_VARIABLES) <= set(server.process_named("raylet").environ())


def test_rays_processes_do_not_interrupt_the_kernels_when_they_wake(server):
    (ingress,) = server.replicas("Ingress")
    assert os.sched_getscheduler(ingress.pid) == os.SCHED_BATCH


def test_after_sigkill_the_port_is_freed_and_nothing_stays(server):
    def port_is_free():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(server.url.rpartition(":")[2]))) != 0

    processes = server.processes()
    folder = Path(server.cluster().environment["RAY_TMPDIR"])
    assert folder.stat().st_mode & 0o077 == 0
    server.process.kill()
    wait_for(port_is_free, 30)  # Ray's default is 60 s
    wait_for(lambda: not survivors(processes) and not folder.exists(), 30)
