"""Run by .ci/shipping. Adapters and the admin routes on real clusters, with processes killed on the way."""

import asyncio
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import httpx2
import pandas as pd
import psutil
import pytest

from harness.adapters import tiny_adapter
from harness.checkpoints import with_other_weights
from harness.clients import Call
from harness.servers import COMMAND, START_SECONDS, free_port, serve, survivors, wait_for
from harness.updates import deploy, with_unloadable_weights
from sameseed import LLM
from tests.shipping.trl_trainer import NAME, Rollouts, Trainer

REPLY = {"max_tokens": 24, "ignore_eos": True, "seed": 1, "logprobs": 0}
KEY = "the-admin-secret"
LOAD, UPDATE = "/v1/load_lora_adapter", "/update_weights_from_disk"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tiny_adapter(tiny_model, folder / "adapter", spread=0.3)
    with_other_weights(tiny_model, folder / "weights")
    return folder


@pytest.fixture(scope="module")
def expected(tiny_model, saved):
    """By the weights' folder and the adapter's name, from engines that started with them."""
    replies = {}
    for weights, model in (("base", tiny_model), ("weights", saved / "weights")):
        with LLM(model, threads=1, adapters={"tuned": str(saved / "adapter")}) as llm:
            for name in (None, "tuned"):
                (reply,) = llm.generate("Hello", model=name, **REPLY)
                replies[weights, name] = reply.system_fingerprint, [each.value for each in reply.logprobs]
    assert len({fingerprint for fingerprint, _ in replies.values()}) == 4
    return replies


@pytest.fixture(scope="class")
def root(saved, tmp_path_factory):
    return shutil.copytree(saved, tmp_path_factory.mktemp("root"), dirs_exist_ok=True)


def post(server, path, key=None, **body):
    headers = {"x-api-key": key} if key else {}
    return httpx2.post(server.url + path, json=body, headers=headers, timeout=START_SECONDS, trust_env=False)


def names(server):
    return [card["id"] for card in httpx2.get(f"{server.url}/v1/models", trust_env=False).json()["data"]][1:]


def answer(call):
    (choice,) = call.choices()
    return call.events[0]["system_fingerprint"], choice["logprobs"]


def on_a_replica_other_than(earlier, server, faults, **fields):
    """The reply of the first request that a later replica takes."""

    def attempt():
        call = Call(server, **fields, cache_salt=(salt := faults.salt("slow"))).wait()
        return set(faults.replicas(salt)).isdisjoint(each.pid for each in earlier) and answer(call)

    return wait_for(attempt, START_SECONDS, pause=1)


class TestTwoReplicasBehindTwoIngresses:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_model, root, faults):
        settings = {"replicas": 2, "ingress_replicas": 2, "threads": 1, "logprobs_mode": "processed_logprobs"}
        admin = {"admin_routes": True, "admin_root": root}
        with serve(tiny_model, environment=faults.environment, **settings, **admin) as server:
            yield server
        assert list(root.glob(".sameseed/*")) == []

    def test_trl_trains_on_while_a_replica_is_killed(self, server, faults, tiny_model, root, tmp_path):
        trainer, engines = Trainer(server.url, tiny_model, root / "trl"), server.replicas("EngineReplica")
        client, rollouts = trainer.vllm_client, Rollouts(server.url, trainer)
        assert trainer.can_sync_adapters()
        assert (client.get_max_model_len(), client.get_dtype()) == (512, "torch.float32")

        def step():
            trainer.step()
            shutil.copytree(root / "trl", tmp_path, dirs_exist_ok=True)  # TRL deletes old versions
            return f"{NAME}-v{trainer.model_version}"

        def step_and_sample():
            name = step()
            wait_for(lambda: sampling.done() or {body["model"] for body, _ in rollouts.made[-16:]} == {name})

        def kill_and_load(*arguments):
            psutil.Process(faults.replicas(salt)[0]).kill()
            type(client).load_lora_adapter(client, *arguments)

        step()
        with ThreadPoolExecutor(1) as thread:
            sampling = thread.submit(asyncio.run, rollouts.run(workers=8))
            try:
                step_and_sample()
                request = REPLY | {"model": f"{NAME}-v2"}
                unbroken = answer(Call(server, **request))
                held = Call(server, **request, stream=True, cache_salt=(salt := faults.salt("held"))).begun()
                client.load_lora_adapter = kill_and_load  # while the server is paused
                step_and_sample()
                del client.load_lora_adapter
                faults.release(salt)
                step_and_sample()
                step_and_sample()
            finally:
                rollouts.is_over = True
            sampling.result()
        assert (answer(held), len(faults.replicas(salt))) == (unbroken, 2)
        assert (rollouts.retries, names(server)) == (0, [f"{NAME}-v4", f"{NAME}-v5"])

        adapters = {folder.name: str(folder) for folder in tmp_path.iterdir()}
        assert {body["model"] for body, _ in rollouts.made} >= adapters.keys() - {f"{NAME}-v1"}
        with LLM(tiny_model, threads=1, adapters=adapters, logprobs_mode="processed_logprobs") as llm:
            for body, record in rollouts.made:
                fields = {name: body[name] for name in body.keys() - {"prompt", "return_tokens_as_token_ids"}}
                (reply,) = llm.generate(body["prompt"], **fields)
                assert record.output_ids == reply.token_ids
                assert record.output_log_probs == [each.value for each in reply.logprobs]

        shutil.rmtree(root / "trl")
        request = REPLY | {"model": f"{NAME}-v5"}
        assert answer(Call(server, **request)) == on_a_replica_other_than(engines, server, faults, **request)

    def test_an_update_outlasts_a_frozen_replica_its_folder_and_every_process(self, server, root, expected):
        request = REPLY | {"model": "tuned", "logprobs_mode": "raw_logprobs"}
        assert post(server, LOAD, lora_name="tuned", lora_path="adapter").status_code == 200
        engines, ingresses = server.replicas("EngineReplica"), server.replicas("Ingress")
        before = answer(Call(server, **request))
        engines[0].suspend()
        try:
            assert post(server, UPDATE, model_path="weights").json()["success"]
        finally:
            with suppress(psutil.NoSuchProcess):
                engines[0].kill()
        after = answer(Call(server, **request))
        assert (before[1], after[1]) == (expected["base", "tuned"][1], expected["weights", "tuned"][1])
        assert before[0] != after[0]

        shutil.rmtree(root / "weights")
        (root / "adapter").rename(root / "moved")
        for process in [*ingresses, *survivors(server.replicas("EngineReplica"))]:
            process.kill()
        load = partial(post, server, LOAD, lora_name="again", lora_path="moved")
        assert (
            wait_for(lambda: (status := load().status_code) < 500 and status, START_SECONDS, pause=1) == 200
        )
        assert [answer(Call(server, **request | {"model": name})) for name in ("tuned", "again")] == [
            after
        ] * 2


class TestShards:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny_model, root):
        settings = {"tensor_parallel_size": 2, "threads": 2, "admin_routes": True, "admin_root": root}
        with serve(tiny_model, environment={"SAMESEED_ADMIN_KEY": KEY}, **settings) as server:
            yield server
            assert KEY not in server.log

    def test_they_take_an_adapter_and_weights_with_the_bits_of_one_device(self, server, expected):
        assert post(server, LOAD, lora_name="tuned", lora_path="adapter").status_code == 401
        assert post(server, LOAD, KEY, lora_name="tuned", lora_path="adapter").status_code == 200
        assert answer(Call(server, **REPLY, model="tuned")) == expected["base", "tuned"]
        assert post(server, UPDATE, KEY, model_path="adapter").status_code == 400
        assert post(server, UPDATE, KEY, model_path="weights").json()["success"]
        for name in (None, "tuned"):
            assert answer(Call(server, **REPLY, model=name)) == expected["weights", name]

    def test_a_table_job_on_the_same_cluster_picks_each_rows_adapter(
        self, server, tiny_model, saved, expected, tmp_path
    ):
        (tmp_path / "in.csv").write_text("prompt,adapter\nHello,\nHello,tuned\n")
        cluster, adapters = server.cluster(), json.dumps({"tuned": str(saved / "adapter")})
        command = [*COMMAND, "batch", "in.csv", "out.jsonl", "--model", tiny_model, "--adapters", adapters]
        command += ["--model-column", "adapter", "--threads", "1", "--ray-address", cluster.address]
        subprocess.run(command, cwd=tmp_path, env=cluster.environment, timeout=START_SECONDS, check=True)
        results = pd.read_json(tmp_path / "out.jsonl", lines=True).sort_values("custom_id")
        fingerprints = [each["body"]["system_fingerprint"] for each in results["response"]]
        assert fingerprints == [expected["base", name][0] for name in (None, "tuned")]

    def test_a_new_deployment_starts_from_its_settings_and_a_failed_one_changes_nothing(
        self, server, tiny_model, root, expected
    ):
        engines = server.replicas("EngineReplica")
        assert post(server, "/pause", KEY).status_code == 200
        settings = {"model": root / "adapter", "threads": 1, "admin_routes": True, "admin_root": root}
        assert deploy(server.cluster(), **settings) == "RUNNING"
        wait_for(lambda: not survivors(engines) and not names(server))
        assert answer(Call(server, **REPLY)) == expected["base", "tuned"]
        wait_for(lambda: not list(root.glob(".sameseed/*")))
        assert [post(server, UPDATE, key, model_path="weights").status_code for key in (None, KEY)] == [
            401,
            200,
        ]

        unloadable = with_unloadable_weights(tiny_model, root / "unloadable")
        assert deploy(server.cluster(), **settings | {"model": unloadable}) == "DEPLOY_FAILED"
        assert deploy(server.cluster(), **settings) == "RUNNING"
        for engine in server.replicas("EngineReplica"):
            engine.kill()
        assert answer(Call(server, **REPLY)) == expected["weights", "tuned"]


def test_an_adapter_of_another_model_stops_the_start_with_one_line(tiny_model, saved, tmp_path):
    tensors = shutil.copytree(saved / "adapter", tmp_path / "misfit") / "adapter_model.safetensors"
    tensors.write_bytes(tensors.read_bytes().replace(b"layers.1.", b"layers.7."))
    adapters = json.dumps({"misfit": str(tensors.parent)})
    command = [*COMMAND, "serve", tiny_model, "--adapters", adapters, "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert "adapter 'misfit'" in done.stderr.splitlines()[-1]
