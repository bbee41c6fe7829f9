"""The admin routes, over two ingresses and real engines. `tests/shipping/check_admin.py` has them on Ray."""

import asyncio
import functools
import json
import os
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from harness.adapters import edit_adapter_config, tiny_adapter
from harness.checkpoints import with_other_weights
from sameseed.deployments import launches, state_store
from sameseed.frontend.admin.state import RETIRED_ADAPTERS
from tests.deployments.in_process import Cluster, replace_ray, until

REQUEST = {"prompt": list(range(5, 45)), "max_tokens": 12, "seed": 1, "ignore_eos": True, "logprobs": 0}
LOAD, UNLOAD, UPDATE = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"


@pytest.fixture(scope="module")
def originals(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    tiny_adapter(tiny_model, folder / "a", seed=1)
    tiny_adapter(tiny_model, folder / "b", seed=2, r=8)
    with_other_weights(tiny_model, folder / "weights")
    return folder


@pytest.fixture
def root(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "root")


@pytest.fixture
def store(monkeypatch):
    return replace_ray(monkeypatch)


@pytest.fixture
def start(tiny_model, root, store):
    """Starts a cluster, which `scenario` closes."""

    async def start(replicas=1, model=tiny_model, **settings):
        settings = {"admin_routes": True, "admin_root": str(root)} | settings
        start.clusters.append(cluster := Cluster(model, **settings))
        for _ in range(replicas):
            await cluster.add_replica()
        return cluster, cluster.add_ingress()

    start.clusters = []
    return start


def scenario(test):
    @functools.wraps(test)
    def run(start, **fixtures):
        async def then_close():
            try:
                await asyncio.wait_for(test(start, **fixtures), 180)
            finally:
                for cluster in start.clusters:
                    await cluster.close()

        asyncio.run(then_close())

    return run


async def post(client, path, status=200, **body):
    response = await client.post(path, json=body)
    assert response.status_code == status, response.text
    return response


async def reply(client, **fields):
    body = (await post(client, "/v1/completions", **REQUEST | fields)).json()
    return body["system_fingerprint"], body["choices"][0]["logprobs"]["token_logprobs"]


async def names(client):
    return [card["id"] for card in (await client.get("/v1/models")).json()["data"]]


async def begun(cluster, call):
    """Starts `call`, and returns once it is in the middle of its reply."""
    for replica in cluster.replicas:
        replica.stall()
    task = asyncio.ensure_future(call)
    await until(lambda: any(each.has_stalled for each in cluster.replicas))
    (replica,) = [each for each in cluster.replicas if each.has_stalled]
    for other in set(cluster.replicas) - {replica}:
        other.go_on()
    return SimpleNamespace(task=task, replica=replica)


def stored_adapters(store):
    return {key.split()[2] for _, key in store.values if " adapter " in key}


@scenario
async def test_an_adapter_reaches_every_ingress_and_replica_and_outlives_its_folder(
    start, root, tiny_model, monkeypatch
):
    monkeypatch.setattr(state_store, "PIECE_BYTES", 5000)
    cluster, first = await start(2, adapters={"given": str(root / "a")})
    second = cluster.add_ingress()
    base, given = await reply(second), await reply(second, model="given")
    await post(first, LOAD, lora_name="a", lora_path=str(root / "a"))
    await post(second, LOAD, lora_name="b", lora_path="b")
    assert await names(first) == [str(tiny_model), "given", "a", "b"]
    assert [len(each.engine._adapters) for each in cluster.replicas] == [2, 2]
    assert await reply(second, model="a") == given
    b = await reply(first, model="b")
    assert len({base[0], given[0], b[0]}) == len({base[1][0], given[1][0], b[1][0]}) == 3

    shutil.rmtree(root / "b")
    shutil.rmtree(root / "a")
    for replica in list(cluster.replicas):
        await replica.kill()
    cluster.replicas.clear()
    await cluster.add_replica()
    assert [await reply(second, model=name) for name in ("given", "b", None)] == [given, b, base]

    await post(first, UNLOAD, lora_name="given")
    await post(second, "/v1/completions", 404, **REQUEST, model="given")
    await post(second, UNLOAD, 404, lora_name="given")
    assert await reply(second, model="a") == given


@scenario
async def test_failover_keeps_to_the_content_that_a_reply_began_with(start, store):
    cluster, client = await start(2, stall_timeout=2)
    await post(client, LOAD, lora_name="policy", lora_path="a")
    old = await reply(client, model="policy")
    running = await begun(cluster, reply(client, model="policy"))
    assert "load_inplace" in (await post(client, LOAD, 400, lora_name="policy", lora_path="b")).text
    await post(client, LOAD, lora_name="policy", lora_path="b", load_inplace=True)
    await cluster.add_replica()
    await running.replica.kill()
    assert await running.task == old != await reply(client, model="policy")

    cluster.replicas.remove(running.replica)
    running = await begun(cluster, post(client, "/v1/completions", 503, **REQUEST, model="policy"))
    for _ in range(RETIRED_ADAPTERS + 1):
        await post(client, LOAD, lora_name="policy", lora_path="a", load_inplace=True)
    assert len(stored_adapters(store)) == RETIRED_ADAPTERS + 1
    assert [len(each.engine._adapters) for each in cluster.replicas] == [1, 1]
    await running.replica.kill()
    assert (await running.task).json()["error"]["code"] == "fingerprint_changed"


@scenario
async def test_concurrent_changes_lose_nothing_and_one_wins_a_name(start, store, root):
    cluster, first = await start(2)
    clients = [first, cluster.add_ingress()] * 3
    loads = [
        client.post(LOAD, json={"lora_name": name, "lora_path": "a"})
        for index, client in enumerate(clients)
        for name in (f"own-{index}", "contested")
    ]
    statuses = [response.status_code for response in await asyncio.gather(*loads)]
    assert (statuses[::2], sorted(statuses[1::2])) == ([200] * 6, [200] + [400] * 5)
    assert len(await names(first)) - 1 == len(stored_adapters(store)) == 7

    await asyncio.gather(*(post(client, UPDATE, model_path="weights") for client in clients[:4]))
    assert len({each.engine.fingerprint for each in cluster.replicas}) == 1
    assert len(list(root.glob(".sameseed/*/*"))) == 1


@scenario
async def test_new_weights_wait_for_running_replies_and_reach_later_replicas(start, root):
    fresh = await reply((await start(model=root / "weights"))[1])
    cluster, client = await start(2, stall_timeout=2)
    old = await reply(client)
    running = await begun(cluster, reply(client))
    await post(client, "/pause?mode=keep")
    queued = asyncio.ensure_future(reply(client))
    await until(lambda: sum(each.open_calls for each in cluster.replicas) == 2)
    update = asyncio.ensure_future(post(client, UPDATE, model_path="weights", weight_version="7"))
    await until(lambda: fresh[0] in [each.engine.fingerprint for each in cluster.replicas])
    assert (update.done(), running.replica.engine.fingerprint) == (False, old[0])
    running.replica.go_on()
    assert await running.task == old
    assert (await update).json().items() >= {"success": True, "num_paused_requests": 1}.items()
    assert ({each.engine.fingerprint for each in cluster.replicas}, queued.done()) == ({fresh[0]}, False)
    await post(client, "/resume")
    assert await queued == fresh != old
    for path in ("/model_info", "/get_server_info"):
        info = (await client.get(path)).json()
        assert (info["model_path"], info["weight_version"]) == ("weights", "7")

    shutil.rmtree(root / "weights")
    assert (await cluster.add_replica()).engine.fingerprint == fresh[0]
    launches.forget_all("app")
    assert list(root.glob(".sameseed/*")) == []


@scenario
async def test_a_reply_that_loses_its_replica_in_an_update_is_not_finished_by_new_weights(start):
    cluster, client = await start(2)
    running = await begun(cluster, post(client, "/v1/completions", 503, **REQUEST))
    update = asyncio.ensure_future(post(client, UPDATE, model_path="weights"))
    await until(lambda: len({each.engine.fingerprint for each in cluster.replicas}) == 2)
    await running.replica.kill()
    assert (await running.task).json()["error"]["code"] == "fingerprint_changed"
    await update

    cluster.replicas.remove(running.replica)
    running = await begun(cluster, post(client, "/v1/completions", 503, **REQUEST))
    await post(client, UPDATE, model_path="weights", abort_all_requests=True)
    assert "aborted" in (await running.task).text
    running.replica.go_on()
    await reply(client)


@scenario
async def test_a_kept_pause_trips_no_timeout_and_survives_failover(start):
    cluster, client = await start(2, stall_timeout=1, step_timeout=1, replica_timeout=1)
    expected = await reply(client)
    running = await begun(cluster, reply(client))
    assert (await post(client, "/pause?mode=keep")).json() == {"status": "paused"}
    running.replica.go_on()
    steps, queued = [each.steps for each in cluster.replicas], asyncio.ensure_future(reply(client))
    await asyncio.sleep(2.1)  # past all three timeouts, and a round of the watch for hung steps
    assert (await client.get("/ready")).status_code == 200
    assert "not idle" in (await post(client, "/flush_cache", 400)).text
    await running.replica.kill()
    await until(lambda: sum(each.open_calls for each in cluster.replicas) == 2)
    assert ([each.steps for each in cluster.replicas], running.task.done()) == (steps, False)
    assert (await post(client, "/resume")).json() == {"status": "resumed"}
    assert await running.task == await queued == expected


@scenario
async def test_a_pause_aborts_or_waits_and_then_refuses(start):
    cluster, client = await start()
    expected = await reply(client)
    running = await begun(cluster, client.post("/v1/completions", json=REQUEST | {"stream": True}))
    await post(client, "/pause")
    *chunks, last = [json.loads(line[6:]) for line in (await running.task).text.split("\n\n") if line]
    assert "aborted" in last["error"]["message"]
    logprobs = [value for chunk in chunks for value in chunk["choices"][0]["logprobs"]["token_logprobs"]]
    assert logprobs == expected[1][: len(logprobs)] != []
    late = await cluster.add_replica()
    await running.replica.kill()
    assert (await post(client, "/v1/completions", 503, **REQUEST)).json()["error"]["code"] == "paused"
    cluster.replicas.remove(running.replica)
    await post(client, "/resume")

    running = await begun(cluster, reply(client))
    pause = asyncio.ensure_future(post(client, "/pause?mode=wait"))
    await until(lambda: late.real._changes._state.pause)
    await post(client, "/v1/completions", 503, **REQUEST)
    assert not pause.done()
    late.go_on()
    await pause
    assert await running.task == expected


@scenario
async def test_the_cache_is_emptied_only_when_asked(start):
    async def cached():
        usage = (await post(client, "/v1/completions", **REQUEST)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    _, client = await start()
    await cached()
    for path in ("/pause?clear_cache=false", "/pause", "/reset_prefix_cache", "/flush_cache?timeout=60"):
        await post(client, path)
        await post(client, "/resume")
        assert await cached() == (32 if "false" in path else 0), path
    for path in ("/pause?mode=sleep", "/pause?mod=keep", "/flush_cache?timeout=-1"):
        await post(client, path, 400)
    assert "query string" in (await post(client, "/pause", 400, mode="keep")).text
    assert await cached() == 32


@scenario
async def test_a_change_waits_for_a_frozen_replica_until_it_is_gone_and_a_missed_one_is_made_up(start):
    cluster, client = await start(2, stall_timeout=0.3)
    frozen = cluster.replicas[0]
    frozen.is_frozen = True
    load = asyncio.ensure_future(post(client, LOAD, lora_name="a", lora_path="a"))
    await asyncio.sleep(0.4)
    assert not load.done()
    cluster.replicas.remove(frozen)
    await load
    cluster.replicas.append(frozen)
    await until(lambda: frozen.engine._adapters)


@scenario
async def test_a_bad_folder_is_a_400_that_changes_nothing(start, root, originals, store):
    def broken(source, name):
        return shutil.copytree(root / source, root / name)

    (root / "link").symlink_to(originals / "a")
    for source, file in (("a", "adapter_model.safetensors"), ("weights", "model.safetensors")):
        (linked := broken(source, f"linked-{source}") / file).unlink()
        linked.symlink_to(originals / source / file)
        os.truncate(broken(source, f"cut-{source}") / file, 2000)
        (pipe := broken(source, f"pipe-{source}") / file).unlink()
        os.mkfifo(pipe)
    edit_adapter_config(broken("a", "dora"), use_dora=True)
    tensors = broken("a", "misfit") / "adapter_model.safetensors"
    tensors.write_bytes(tensors.read_bytes().replace(b"layers.1.", b"layers.7."))
    index = {"weight_map": {"lm_head.weight": str(originals / "weights" / "model.safetensors")}}
    (broken("weights", "indexed") / "model.safetensors.index.json").write_text(json.dumps(index))
    config = broken("weights", "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    outside = dict.fromkeys([str(originals / "a"), "../nowhere", "link"], "not under admin_root")
    both = outside | {"missing": "not a folder", "a\0": "null", "x" * 300: "too long"}
    bad_adapters = both | {"dora": "use_dora", "misfit": "layers.7", "weights": "not a PEFT adapter"}
    bad_weights = both | {"indexed": "not in the folder", "other": "'other' has another", "a": "config.json"}
    for source, bad in (("a", bad_adapters), ("weights", bad_weights)):
        bad[f"linked-{source}"], bad[f"pipe-{source}"] = "not under admin_root", "not a regular file"
        bad[f"cut-{source}"] = f"cut-{source}/"

    cluster, client = await start(adapters={"kept": str(root / "b")})
    before = await reply(client, model="kept"), dict(store.values)
    for path, words in bad_adapters.items():
        refusal = await post(client, LOAD, 400, lora_name="kept", lora_path=path, load_inplace=True)
        assert words in refusal.json()["error"]["message"], path
    for path, words in bad_weights.items():
        refusal = (await post(client, UPDATE, 400, model_path=path)).json()
        assert (refusal["success"], words in refusal["message"]) == (False, True), refusal
        assert ".sameseed" not in refusal["message"]
    await post(client, LOAD, 400, lora_name=cluster.settings.model, lora_path="a")
    assert (await reply(client, model="kept"), store.values) == before
    assert list(root.glob(".sameseed/*/*")) == []


@scenario
async def test_one_engines_unexpected_error_or_a_misspelt_field_stops_a_change(start):
    def out_of_memory(folder):
        raise MemoryError

    cluster, client = await start(2, unknown_fields="warn")
    before = await reply(client)
    assert (
        "abort_all_request"
        in (await post(client, UPDATE, 400, model_path="weights", abort_all_request=True)).text
    )
    cluster.replicas[0].real._changes._updates.prepare = out_of_memory
    assert "MemoryError" in (await post(client, UPDATE, 400, model_path="weights")).text
    assert [each.engine.fingerprint for each in cluster.replicas] == [before[0]] * 2


@scenario
async def test_the_routes_need_the_admin_key_and_show_no_secret(start, key_file):
    secrets = {"api_key": "for-clients", "admin_key": "for-admins", "watermark_key_file": key_file}
    cluster, client = await start(**secrets, admin_root=None, logprobs_mode="processed_logprobs")
    as_client, as_admin = {"x-api-key": "for-clients"}, {"authorization": "Bearer for-admins"}
    paths = (await client.get("/openapi.json", headers=as_client)).json()["paths"]
    guarded = [
        LOAD,
        UNLOAD,
        UPDATE,
        "/pause",
        "/resume",
        "/reset_prefix_cache",
        "/flush_cache",
        "/server_info",
    ]
    for path in guarded:
        for method in paths[path]:
            assert (await client.request(method, path, headers=as_client)).status_code == 401
    assert (await client.post("/pause%0A", headers=as_client)).status_code == 401
    assert (await client.get("/v1/models", headers=as_admin)).status_code == 401
    info = await client.get("/server_info?config_format=json", headers=as_admin | {"origin": "http://ours"})
    assert not [secret for secret in secrets.values() if secret in info.text]
    config = info.json()["vllm_config"]
    assert config["lora_config"] == {"max_lora_rank": 64, "max_loras": 8}
    assert (
        config["model_config"].items()
        >= {"dtype": "torch.float32", "logprobs_mode": "processed_logprobs"}.items()
    )
    refusal = await client.post(LOAD, json={"lora_name": "a", "lora_path": "a"}, headers=as_admin)
    assert (refusal.status_code, "no admin_root" in refusal.text) == (400, True)

    cluster.settings = replace(cluster.settings, admin_key=())
    keyless = cluster.add_ingress()
    asked = [
        {},
        as_client | {"origin": "http://theirs"},
        as_client | {"sec-fetch-site": "cross-site"},
        as_client,
    ]
    assert [(await keyless.post("/resume", headers=each)).status_code for each in asked] == [
        401,
        403,
        403,
        200,
    ]


@scenario
async def test_without_admin_routes_there_are_none_and_no_request_looks_anything_up(start, root, store):
    _, client = await start(admin_routes=False, admin_root=None, adapters={"a": str(root / "a")})
    reads = store.reads
    await reply(client, model="a")
    for path in (LOAD, UNLOAD, UPDATE, "/pause", "/resume", "/reset_prefix_cache", "/flush_cache"):
        await post(client, path, 404)
    assert "vllm_config" not in (await client.get("/server_info")).json()
    assert store.reads == reads


@scenario
async def test_a_new_launch_starts_from_its_settings_and_a_rollback_rejoins_the_old_one(
    start, store, monkeypatch
):
    old, old_client = await start(config="old")
    await post(old_client, LOAD, lora_name="a", lora_path="a")
    new, new_client = await start(config="new")
    await post(new_client, LOAD, lora_name="b", lora_path="b")
    new.replicas += old.replicas  # as in a rolling update
    await post(new_client, "/pause")
    await reply(old_client, model="a")
    await post(new_client, "/resume")
    for _ in range(8):
        await reply(new_client, model="b")
    _, rolled_back = await start(config="old")
    assert await reply(rolled_back, model="a") == await reply(old_client, model="a")

    def status():
        assert len(stored_adapters(store)) == 2
        return SimpleNamespace(applications={"app": SimpleNamespace(status=next(statuses))})

    statuses = iter(["DEPLOYING", "DEPLOY_FAILED", "RUNNING"])
    monkeypatch.setattr("ray.serve.status", status)
    monkeypatch.setattr(launches, "POLL_SECONDS", 0)
    await launches.forget_replaced(new.first)
    assert list(statuses) == []
    assert not [key for _, key in store.values if old.first.launch in key]
    again = (await start(replicas=0, config="old"))[1]
    assert [(await names(client))[1:] for client in (again, new_client)] == [[], ["b"]]


def test_a_new_process_finds_the_latest_of_many_states_in_a_few_lookups(store):
    async def changes():
        first = launches.begin({})
        writer, most = state_store.StateStore(first), 0
        for number in range(1, 200):
            await writer.change(lambda state: replace(state, weight_version=str(state.number + 1)))
            store.reads = 0
            assert (await state_store.StateStore(first).read()).weight_version == str(number)
            most = max(most, store.reads)
        return most

    assert asyncio.run(changes()) < 50
    assert sum(map(bool, store.values.values())) == 1
