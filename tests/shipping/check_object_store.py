"""Run by .ci/shipping, which provides rclone as an S3 server. The jobs here are real ones."""

import gzip
import os
import subprocess

import psutil
import pytest

from harness.servers import COMMAND, START_SECONDS, survivors, wait_for
from tests.shipping.conftest import SECRET
from tests.shipping.nodes import three_nodes
from tests.support.batches import jsonl, results

LINES, FIRST_HELD = 12, 8


def arguments_for(store, name, model, held):
    bodies = [{"prompt": f"Line {n}", "seed": n, "ignore_eos": True} for n in range(LINES)]
    bodies[FIRST_HELD:] = [body | {"cache_salt": held} for body in bodies[FIRST_HELD:]]
    bodies[0] |= {"url": "/v1/embeddings"}
    bodies[1] |= {"prompt": "too long " * 500}
    store.pipe_file(f"bucket/{name}/in.jsonl.gz", gzip.compress(jsonl(bodies).encode()))
    addresses = [f"s3://bucket/{name}/{file}" for file in ("in.jsonl.gz", "out.jsonl")]
    return ["batch", *addresses, "--model", str(model), "--threads", "1"]


def saved_lines(store, name):
    return sum(store.cat_file(part).count(b"\n") for part in store.find(f"bucket/{name}/out.jsonl.parts"))


def test_a_job_on_its_own_cluster_is_killed_and_resumes(store, faults, tiny_model):
    command = [*COMMAND, *arguments_for(store, "alone", tiny_model, held := faults.salt("held"))]
    environment = os.environ | faults.environment
    with subprocess.Popen(command, env=environment) as first:
        try:
            wait_for(lambda: first.poll() or saved_lines(store, "alone") == FIRST_HELD, START_SECONDS)
            started = psutil.Process(first.pid).children(recursive=True)
        finally:
            first.kill()
    wait_for(lambda: not survivors(started))
    assert not store.exists("bucket/alone/out.jsonl")

    faults.release(held)
    second = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=START_SECONDS)
    assert second.returncode == 1, second.stderr
    assert "ERROR" not in second.stderr
    assert "12 lines: 10 succeeded, 2 failed" in second.stdout
    assert f"{16 * (LINES - FIRST_HELD)} reply tokens" in second.stdout
    found = results("s3://bucket/alone/out.jsonl")
    assert [found[f"line-{n + 1}"]["response"]["status_code"] for n in range(LINES)] == [404, 400] + [
        200
    ] * 10
    assert found["line-2"]["error"]["message"].startswith("Line 2: prompt is too long")
    assert len(store.find("bucket/alone")) == 3  # the input, the output and its origin


def test_a_ray_job_grows_to_both_nodes_and_when_stopped_leaves_no_application(store, faults, tiny_model):
    arguments = arguments_for(store, "job", tiny_model, held := faults.salt("held"))
    with three_nodes(faults.environment | {"RAY_JOB_STOP_WAIT_TIME_S": "30"}) as nodes:
        nodes.submit(
            "job", "sameseed", *arguments, "--max-slots", 1, "--max-replicas", 2, "--upscale-delay", 1
        )

        def has_grown():
            assert nodes.job("job")["status"] in ("PENDING", "RUNNING"), nodes.log("job")
            return len(faults.replicas(held)) == 4  # two lines for each slot

        wait_for(has_grown, START_SECONDS)
        assert len(set(faults.replicas(held))) == 2
        nodes.command("ray", "job", "stop", "job")
        wait_for(lambda: not nodes.applications())
    assert saved_lines(store, "job") == FIRST_HELD


@pytest.mark.parametrize(
    ("source", "output", "secret", "reason"),
    [
        (
            "bucket/missing",
            "bucket/out",
            SECRET,
            "The input 's3://bucket/missing' cannot be used: no such file",
        ),
        ("bucket/in", "bucket/in", SECRET, "it is the input"),
        ("bucket/in", "bucket/out", "wrong", "cannot be used"),
    ],
)
def test_a_wrong_address_or_key_is_refused_in_one_line(store, tiny_model, source, output, secret, reason):
    store.pipe_file("bucket/in", b'{"prompt": "Hello"}')
    command = [*COMMAND, "batch", f"s3://{source}", f"s3://{output}", "--model", tiny_model]
    environment = os.environ | {"AWS_SECRET_ACCESS_KEY": secret}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert reason in done.stderr
