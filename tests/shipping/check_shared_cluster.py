"""A cluster that someone else runs: joining it, and deploying to it from a Serve config."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.clients import Call, status
from harness.servers import COMMAND, ROOT, START_SECONDS, Server, ray_cluster, wait_for
from sameseed.core.errors import SetupError
from sameseed.deployments.preflight import check_serve_args

KEY = "key-from-the-node"
REPLY = {"max_tokens": 30, "ignore_eos": True, "seed": 1, "headers": {"authorization": f"Bearer {KEY}"}}
RAYS_GRPC_DEFAULTS = {
    "RAY_SERVE_PROXY_USE_GRPC": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(4 << 20),
}
SERVE_CLI = Path(sys.executable).with_name("serve")


@pytest.fixture(scope="module")
def cluster(faults):
    with ray_cluster(faults.environment | RAYS_GRPC_DEFAULTS) as cluster:
        yield cluster


def refusal(cluster, *arguments):
    command = [*COMMAND, "serve", "--ray-address", cluster.address, *map(str, arguments)]
    result = subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2
    assert "Traceback" not in result.stdout + result.stderr
    return result.stderr.splitlines()[-1]


def test_a_port_that_the_cluster_would_ignore_is_refused(cluster, tiny_model):
    assert f"port {cluster.port}" in refusal(cluster, tiny_model, "--port", 1)


def test_a_refusal_inside_a_replica_ends_the_command_in_one_line(cluster, tiny_model):
    line = refusal(cluster, tiny_model, "--port", cluster.port, "--kv-cache-tokens", 64)
    assert line == "sameseed: kv_cache_tokens is 64, below the max_model_len of 512"


@pytest.fixture(scope="module")
def server(cluster, tiny_model, tmp_path_factory):
    settings = {"model": str(tiny_model), "threads": 1, "max_slots": 4, "drain_timeout": 0.5}
    settings |= {"min_replicas": 0, "max_replicas": 2, "upscale_delay": 0.5, "downscale_delay": 3}
    application = {"name": "configured", "import_path": "sameseed.deployments.app:build", "args": settings}
    # The builder runs with the application's environment, and the ingress with its own over that.
    application["runtime_env"] = {"env_vars": {"SAMESEED_API_KEY": "revoked"}}
    ingress = {"num_cpus": 0, "runtime_env": {"env_vars": {"SAMESEED_API_KEY": KEY}}}
    application["deployments"] = [{"name": "Ingress", "ray_actor_options": ingress}]
    config = tmp_path_factory.mktemp("serve") / "config.yaml"
    config.write_text(json.dumps({"applications": [application]}))
    command = [SERVE_CLI, "run", "--non-blocking", "--address", cluster.address, config]
    subprocess.run(command, env=cluster.environment, check=True, timeout=START_SECONDS)
    server = Server(f"http://127.0.0.1:{cluster.port}", cluster.process, config)
    wait_for(lambda: status(server, "/health") == 200, START_SECONDS)
    return server


def test_load_adds_a_replica_and_its_removal_loses_no_stream(server, faults):
    def held_stream(salt):
        return Call(server, **REPLY, stream=True, cache_salt=salt).begun()

    expected, load = Call(server, **REPLY).choices(), faults.salt("held")
    busy, streams = [held_stream(load) for _ in range(5)], {}

    def a_stream_is_on_each_replica():
        call = held_stream(salt := faults.salt("held"))
        if streams.setdefault(faults.replicas(salt)[0], (call, salt))[0] is not call:
            call.leave()
        return len(streams) == 2

    wait_for(a_stream_is_on_each_replica)
    faults.release(load)
    assert [call.choices() for call in busy] == [expected] * 5

    # Two streams need only one replica, and outlast the other's drain_timeout.
    wait_for(lambda: sum(len(faults.replicas(salt)) for _, salt in streams.values()) == 3)
    wait_for(lambda: len(server.replicas("EngineReplica")) == 1)
    for call, salt in streams.values():
        faults.release(salt)
        assert call.choices() == expected


def test_a_request_too_large_for_grpc_is_answered(server):
    words = [f"{index:04}" + "x" * 1020 for index in range(4096)]  # 4 MiB
    assert Call(server, **REPLY, bad_words=words).choices() == Call(server, **REPLY).choices()


def test_the_key_comes_from_the_ingress_and_not_from_the_builder(server):
    assert Call(server, headers={"authorization": "Bearer revoked"}).wait().status == 401
    # A 400 shows that the key was accepted, and needs no engine.
    assert Call(server, **REPLY | {"max_tokens": -1}).wait().status == 400


def test_from_zero_replicas_a_request_wakes_the_service(server):
    wait_for(lambda: not server.replicas("EngineReplica"))
    assert status(server, "/ready") == 200
    assert len(Call(server, **REPLY).choices()[0]["ids"]) == REPLY["max_tokens"]


def test_a_job_driver_gets_replies_deadlines_and_a_bounded_wait(server, cluster, faults, tiny_model):
    arguments = [cluster.address, "configured", tiny_model, faults.salt("slow"), faults.salt("held")]
    command = [sys.executable, "-m", "tests.shipping.driver", *arguments]
    lines = subprocess.check_output(command, env=cluster.environment, cwd=ROOT, text=True, timeout=300)
    same_ids, past_the_deadline, for_another_revision, with_no_replica = lines.splitlines()[-4:]
    assert (same_ids, past_the_deadline, for_another_revision) == ("20 21", "timeout", "updating")
    assert with_no_replica == "no_replica no_replica overloaded"


@pytest.mark.parametrize("args", [{"api_key": KEY}, {"port": 1}, {"max_slot": 1}], ids=str)
def test_the_builder_refuses_what_does_not_belong_in_a_serve_config(args):
    with pytest.raises(SetupError, match=next(iter(args))) as refused:
        check_serve_args(args)
    assert KEY not in str(refused.value)
