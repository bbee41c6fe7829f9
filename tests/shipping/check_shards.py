"""Run by .ci/shipping. Shards as real processes, on a model with experts and recurrent layers."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from harness.checkpoints import tiny_checkpoint
from harness.clients import Call
from harness.families import tiny_family
from harness.servers import COMMAND, START_SECONDS, serve, survivors, wait_for
from harness.updates import deploy, with_unloadable_weights
from sameseed import LLM
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import Settings
from sameseed.workers.processes import run_on_shards
from sameseed.workers.startup import load_model

REPLY = {"max_tokens": 30, "ignore_eos": True, "logprobs": 2, "stream": True}
BODIES = [REPLY | {"prompt": "A long prompt. " * seed + "Go", "seed": seed} for seed in range(6)]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny_family(tmp_path_factory.mktemp("hybrid"), "qwen3.5-moe")


def begin(server, **extra):
    return [Call(server, **body, **extra).begun() for body in BODIES]


def replies(calls):
    return [(call.choices(), {event["system_fingerprint"] for event in call.events}) for call in calls]


@pytest.fixture(scope="module")
def on_one_and_four(hybrid, faults):
    """The replies of one shard, of streams that an update moves from one shard to four, and of four."""
    with (
        serve(hybrid, environment=faults.environment, drain_timeout=1) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        one, salt = replies(begin(server)), faults.salt("held")
        moved = begin(server, cache_salt=salt)
        update = pool.submit(deploy, server.cluster(), model=hybrid, tensor_parallel_size=4)
        wait_for(lambda: len(set(faults.replicas(salt))) == 2, START_SECONDS)
        faults.release(salt)
        assert (update.result(), len(followers(server))) == ("RUNNING", 3)
        return one, replies(moved), replies(begin(server))


def followers(server):
    return survivors(each for each in server.processes() if "EngineShard" in title(each))


def title(process):
    try:
        return "".join(process.cmdline()[:1])
    except psutil.NoSuchProcess:
        return ""


def test_a_stream_moves_from_one_shard_to_four_and_nothing_changes(on_one_and_four):
    one, moved, four = on_one_and_four
    assert one == moved == four


class TestTwoReplicasOfTwoShards:
    @pytest.fixture(scope="class")
    @staticmethod
    def expected(on_one_and_four):
        return on_one_and_four[0]

    @pytest.fixture(scope="class")
    @staticmethod
    def server(hybrid, faults, expected):
        settings = {"replicas": 2, "tensor_parallel_size": 2, "stall_timeout": 8, "step_timeout": 600}
        with serve(hybrid, environment=faults.environment, **settings) as server:
            yield server
            shards = followers(server)
        assert survivors(shards) == []

    def test_they_reply_as_one_shard_does_and_talk_only_on_loopback(self, server, expected):
        assert replies(begin(server)) == expected
        sockets = [
            each
            for shard in followers(server) + server.replicas("EngineReplica")
            for each in shard.net_connections()
        ]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} - {"::1"} == {"127.0.0.1"}

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
    def test_a_shard_that_dies_or_hangs_takes_its_replica_and_no_reply(
        self, server, faults, expected, number
    ):
        def on_both_replicas():
            calls = begin(server, cache_salt=(salt := faults.salt("held")))
            if len(set(faults.replicas(salt))) == 2:
                return calls, salt
            faults.release(salt)
            return replies(calls) and None

        calls, salt = wait_for(on_both_replicas, START_SECONDS)
        leaders, (shard, _) = server.replicas("EngineReplica"), followers(server)
        shard.send_signal(number)
        wait_for(lambda: len(survivors(leaders)) == 1, 60)
        faults.release(salt)
        assert replies(calls) == expected
        assert len(faults.replicas(salt)) > len(calls)  # some were resumed
        wait_for(lambda: not survivors([shard]), 60)


def run(*arguments):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=START_SECONDS
    )


def test_an_autoscaled_batch_job(hybrid, tmp_path):
    body = {"prompt": "Hello", "max_tokens": 8, "seed": 3, "return_token_ids": True}
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    ended = run("batch", source, output, "--model", hybrid, "--tensor-parallel-size", 2, "--max-replicas", 2)
    assert ended.returncode == 0, ended.stderr
    (choice,) = json.loads(output.read_text())["response"]["body"]["choices"]
    assert choice["token_ids"] == LLM(hybrid).generate("Hello", max_tokens=8, seed=3)[0].token_ids


def test_the_check_command(hybrid, tiny_model, tmp_path):
    ended = run("check", hybrid, "--tensor-parallel-size", 2)
    assert (ended.returncode, ended.stdout.count("give the bits of one device")) == (0, 1), ended
    refused = run("check", with_unloadable_weights(tiny_model, tmp_path / "bad"), "--tensor-parallel-size", 2)
    assert (refused.returncode, "intermediate_size" in refused.stderr.splitlines()[-1]) == (2, True)


def memory_taken_by_loading(settings, small_model, shard):
    def load(model):
        return load_model(settings, open_checkpoint(str(model), weights=True), 16, shard=shard)

    load(small_model)  # so that all the code is imported
    before = psutil.Process().memory_info().rss
    _held = load(settings.model)
    return psutil.Process().memory_info().rss - before


def test_each_of_two_shards_holds_about_half_of_the_weights(tiny_model, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 256, "vocab_size": 16384}
    stored = (tiny_checkpoint(tmp_path, **sizes) / "model.safetensors").stat().st_size
    settings = Settings(model=str(tmp_path), tensor_parallel_size=2)
    taken = run_on_shards(settings, partial(memory_taken_by_loading, settings, tiny_model))
    assert [each / stored for each in taken] == pytest.approx([0.5, 0.5], abs=0.06)
