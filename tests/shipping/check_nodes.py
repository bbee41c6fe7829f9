"""Run by .ci/shipping. On three nodes: a batch job that is killed and run again, then a shipped config."""

import json

import psutil
import pytest
import yaml

from harness.clients import Call
from harness.servers import ROOT, START_SECONDS, Server, free_port, wait_for
from tests.shipping.nodes import three_nodes
from tests.support.batches import jsonl, results

LINES, FIRST_HELD = 24, 12
REPLY = {"max_tokens": 24, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
BANS = dict.fromkeys(range(100, 250), -100)  # long enough to go through the bias cache


def body(number):
    return REPLY | {"prompt": f"Line {number}", "seed": number, "logit_bias": BANS if number % 2 else None}


@pytest.fixture(scope="module")
def nodes(faults):
    with three_nodes(faults.environment) as nodes:
        yield nodes


@pytest.fixture(scope="module")
def resumed_job(nodes, faults, tiny_model, tmp_path_factory):
    folder, held = tmp_path_factory.mktemp("job"), faults.salt("held")
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    bodies = [
        body(n) | {"stream": True, "cache_salt": held if n >= FIRST_HELD else None} for n in range(LINES)
    ]
    requests = [
        {"custom_id": str(n), "url": "/v1/completions", "body": each} for n, each in enumerate(bodies)
    ]
    source.write_text(jsonl(requests))
    command = ["sameseed", "batch", source, output, "--model", tiny_model]
    command += ["--replicas", 2, "--threads", 1, "--max-slots", 2]

    def half_is_done():
        assert nodes.job("first")["status"] in ("PENDING", "RUNNING"), nodes.log("first")
        return len(faults.replicas(held)) == 8  # two lines for each slot

    nodes.submit("first", *command)
    wait_for(half_is_done, START_SECONDS)
    psutil.Process(int(nodes.job("first")["driver_info"]["pid"])).kill()
    kept, left_behind = output.read_text(), list(nodes.applications())
    with output.open("a") as file:
        file.write('{"id":"batch_req_13","custom_id":"12","resp')
    faults.release(held)
    nodes.submit("second", *command)
    wait_for(lambda: nodes.job("second")["status"] not in ("PENDING", "RUNNING"), START_SECONDS)
    assert nodes.job("second")["status"] == "SUCCEEDED", nodes.log("second")
    return output, kept, left_behind, faults.replicas(held)[8:], nodes.applications()


def test_a_killed_job_resumes_on_both_replicas_and_leaves_no_application(resumed_job):
    output, kept, left_behind, replicas, applications = resumed_job
    assert kept.count("\n") == FIRST_HELD
    assert output.read_text().startswith(kept)
    assert sorted(map(int, results(output))) == list(range(LINES))
    assert (len(replicas), len(set(replicas))) == (LINES - FIRST_HELD, 2)
    assert [name.rpartition("-")[0] for name in left_behind] == ["batch-out-jsonl"]
    assert applications == {}


@pytest.fixture(scope="module")
def server(nodes, resumed_job, tiny_model, tmp_path_factory):
    """The shipped config, changed only to use a tiny model and to let all nodes share one address."""
    config = yaml.safe_load((ROOT / "configs/cpu-autoscaled.yaml").read_text())
    config |= {
        "proxy_location": "HeadOnly",
        "http_options": {"host": "127.0.0.1", "port": (port := free_port())},
    }
    config["applications"][0]["args"] |= {"model": str(tiny_model), "threads": 1, "ingress_replicas": 1}
    (path := tmp_path_factory.mktemp("serve") / "config.yaml").write_text(json.dumps(config))
    nodes.command("serve", "deploy", path)

    def is_running():
        application = nodes.applications()["sameseed"]
        assert application["status"] != "DEPLOY_FAILED", application
        return application["status"] == "RUNNING"

    wait_for(is_running, START_SECONDS)
    return Server(f"http://127.0.0.1:{port}", nodes.process, path)


def test_the_replies_of_a_batch_are_those_over_http(server, resumed_job):
    calls = [Call(server, **body(number)) for number in range(LINES)]
    in_batch = results(resumed_job[0])
    for number, call in enumerate(calls):
        expected, found = call.wait().events[0], in_batch[str(number)]["response"]["body"]
        assert found["choices"] == expected["choices"]
        assert found["system_fingerprint"] == expected["system_fingerprint"]


def test_removing_a_node_in_mid_stream_loses_no_reply(nodes, server, faults):
    engines = nodes.engines("sameseed")
    assert sorted(engines.values()) == sorted(nodes.workers)
    expected = [Call(server, **body(number)).choices() for number in range(4)]
    salts = [faults.salt("held") for _ in expected]
    streams = [Call(server, **body(n), stream=True, cache_salt=salt).begun() for n, salt in enumerate(salts)]
    assert {faults.replicas(salt)[0] for salt in salts} == set(engines)

    (_, node), (survivor, _) = engines.items()
    nodes.remove(node)
    wait_for(lambda: all(faults.replicas(salt)[-1] == survivor for salt in salts))
    for salt in salts:
        faults.release(salt)
    assert [stream.choices() for stream in streams] == expected
