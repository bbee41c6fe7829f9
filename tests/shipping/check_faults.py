"""Run by .ci/shipping. Faults of the processes around the engines, and the ways in which a server ends."""

import signal
from pathlib import Path

import pytest

from harness.clients import Call, is_ready
from harness.servers import serve, survivors, wait_for

REPLY = {"max_tokens": 24, "ignore_eos": True, "seed": 1, "stream": True}


@pytest.fixture(scope="module")
def server(tiny_model, faults):
    with serve(tiny_model, environment=faults.environment, threads=1, drain_timeout=2) as server:
        yield server


@pytest.mark.parametrize(
    ("victim", "number"),
    [("ProxyActor", signal.SIGKILL), ("ProxyActor", signal.SIGSTOP), ("Ingress", signal.SIGSTOP)],
)
def test_service_returns_and_a_cut_stream_can_be_continued(server, faults, victim, number):
    (unbroken,) = Call(server, **REPLY).choices()
    call = Call(server, **REPLY, cache_salt=faults.salt("held")).begun()
    (process,) = server.replicas(victim)
    process.send_signal(number)
    wait_for(lambda: not survivors([process]) and is_ready(server), 20)  # with Ray's defaults, 30 to 100 s
    (cut,) = call.choices()
    (rest,) = Call(server, **REPLY, completion_token_ids=cut["ids"]).choices()
    assert (cut["finish"], cut["ids"] + rest["ids"]) == (None, unbroken["ids"])


def test_replies_that_outlast_the_drain_end_with_an_error(server, faults):
    salt = faults.salt("held")
    whole, stream = (Call(server, **REPLY | {"stream": each}, cache_salt=salt) for each in (False, True))
    wait_for(lambda: len(faults.replicas(salt)) == 2 and stream.events)
    server.process.terminate()
    assert [(call.wait().status, call.error["code"]) for call in (whole, stream)] == [
        (503, "stopping"),
        (200, "stopping"),
    ]
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        ("raylet", signal.SIGKILL, "its raylet has ended"),
        ("gcs_server", signal.SIGKILL, "its gcs_server has ended"),
        ("raylet", signal.SIGSTOP, "its raylet no longer answers"),
    ],
)
def test_when_the_private_cluster_dies_the_command_exits_and_leaves_nothing(
    tiny_model, victim, number, cause
):
    with serve(tiny_model, threads=1) as server:
        processes = server.processes()
        folder = Path(server.cluster().environment["RAY_TMPDIR"])
        server.process_named(victim).send_signal(number)
        assert server.process.wait(120) == 2
        assert server.log.splitlines()[-1] == f"sameseed: The private Ray cluster has died: {cause}."
        assert (survivors(processes), folder.exists()) == ([], False)
