"""Failures on a real server with two engines and two ingresses. The last test stops that server."""

import json
import signal
from collections import Counter

import psutil
import pytest

from harness.checkpoints import tiny_checkpoint
from harness.clients import Call, status
from harness.servers import free_port, serve, survivors, wait_for
from harness.tokenizers import byte_level_tokenizer
from tests.api.client import Client

KEY = "918273645546372819"
SECRET_PROMPT = "a prompt that no log may hold"
VOCABULARY = 50_000
LONG = {"prompt": SECRET_PROMPT, "max_tokens": 40, "ignore_eos": True, "stream": True, "seed": 1}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 8, "maxItems": 8}
KINDS = [
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5, "watermarking": False},
    {"ignore_eos": False, "max_tokens": 100, "structured_outputs": {"json": SCHEMA}},
    {"watermarking": True},
    {"n": 2, "logprobs": 1, "echo": True},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory, faults):
    folder = tmp_path_factory.mktemp("failover")
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"w{index}w" for index in range(VOCABULARY - len(tokenizer))])
    (folder / "key").write_text(KEY)
    with serve(
        tiny_checkpoint(folder / "model", tokenizer=tokenizer),
        environment=faults.environment,
        replicas=2,
        ingress_replicas=2,
        threads=1,
        max_slots=24,
        stall_timeout=6,
        step_timeout=4,
        drain_timeout=60,
        metrics_port=free_port(),
        watermark_key_file=folder / "key",
    ) as server:
        yield server


def sixteen_requests(server, **extra):
    """Every kind of state that a resumed reply must rebuild, in 20 sequences. Four are unstreamed."""
    bodies = [LONG | KINDS[index % 4] | {"seed": index, "stream": index < 12} for index in range(16)]
    return [Call(server, **body, **extra) for body in bodies]


def test_a_chats_next_turn_finds_its_pages_whichever_ingress_takes_it(server):
    client = Client(server.url)
    for number in range(8):
        messages, earlier = [{"role": "system", "content": "Be brief. " * 5}], 0
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {turn} of chat {number}, at some length."})
            usage = client.chat(messages, max_tokens=1).usage
            assert usage["prompt_tokens_details"]["cached_tokens"] > earlier - 16
            messages.append({"role": "assistant", "content": "Yes."})
            earlier = usage["prompt_tokens"]


@pytest.fixture(scope="module")
def unbroken(server):
    return [call.choices() for call in sixteen_requests(server)]


def wait_for_two_engines(server, faults):
    def both_answer():
        salt = faults.salt("slow")
        for call in [Call(server, max_tokens=10, ignore_eos=True, cache_salt=salt) for _ in range(6)]:
            call.choices()
        return len(set(faults.replicas(salt))) == 2

    wait_for(both_answer, 300)


def test_everything_listens_on_loopback_and_only_engines_load_torch(server):
    processes = [psutil.Process(server.process.pid), *server.processes()]
    sockets = [each for process in processes for each in process.net_connections()]
    addresses = {each.laddr.ip for each in sockets} | {each.raddr.ip for each in sockets if each.raddr}
    assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}
    with_torch = [each for each in processes if any("libtorch" in part.path for part in each.memory_maps())]
    assert with_torch == server.replicas("EngineReplica") != []


def signal_an_engine_in_mid_reply(server, faults, number):
    """Returns that engine's process, and the replies to the sixteen requests."""
    wait_for_two_engines(server, faults)
    salt = faults.salt("held")
    calls = sixteen_requests(server, cache_salt=salt)
    wait_for(lambda: len(faults.replicas(salt)) == 20 and all(call.events for call in calls[:12]))
    pid, lost = Counter(faults.replicas(salt)).most_common(1)[0]
    (engine := psutil.Process(pid)).send_signal(number)
    faults.release(salt)
    replies = [call.choices() for call in calls]
    assert len(faults.replicas(salt)) == 20 + lost  # each lost sequence was resumed, and no other
    return engine, replies


@pytest.fixture(scope="module")
def frozen(server, faults):
    return signal_an_engine_in_mid_reply(server, faults, signal.SIGSTOP)


def test_sixteen_replies_outlive_a_frozen_replica(unbroken, frozen):
    """Early, so that the tests below run while Serve replaces it."""
    _, replies = frozen
    assert replies == unbroken


def test_tokens_are_grouped_unless_the_interval_says_otherwise(server):
    def sizes(**extra):
        body = LONG | {"max_tokens": 100, "allowed_token_ids": list(range(1000, 2000))} | extra
        return [len(event["choices"][0]["token_ids"]) for event in Call(server, **body).wait().events]

    assert sizes(stream_interval=1) == [1] * 100
    assert sizes(stream_interval=33) == [1, 33, 33, 33]
    grouped = sizes()
    assert (grouped[0], sum(grouped)) == (1, 100)
    assert len(grouped) < 100


def twenty_biased_requests(server, first_banned):
    banned = range(first_banned, first_banned + 40_000)
    bias = dict.fromkeys(map(str, banned), -100)
    calls = [Call(server, **LONG | {"seed": seed}, logit_bias=bias) for seed in range(20)]
    tokens = [token for call in calls for token in call.choices()[0]["ids"]]
    assert len(tokens) == 20 * LONG["max_tokens"]
    assert not any(token in banned for token in tokens)


@pytest.fixture(scope="module")
def first_bias_metrics(server):
    """The metrics after the server's first long list. Tests that send others use this, to come later."""
    twenty_biased_requests(server, 1000)
    wait_for(
        lambda: server.metric("bias_cache_queries_total") == 20 and server.metric("bias_normalizations_total")
    )
    return server.metrics()


def test_a_long_bias_list_is_normalized_once_in_the_cluster(first_bias_metrics):
    def by_replica(metric):
        return [value for name, _, value in first_bias_metrics if name == f"ray_sameseed_{metric}_total"]

    assert len(by_replica("bias_cache_queries")) == 2
    assert sum(by_replica("bias_cache_hits")) == 18
    assert by_replica("bias_normalizations") == [1]


@pytest.mark.usefixtures("first_bias_metrics")
def test_a_long_bad_bias_list_is_refused_by_entry(server):
    call = Call(server, logit_bias=dict.fromkeys(map(str, range(500)), 1) | {"cat": 1}).wait()
    assert (call.status, call.error["param"]) == (400, "logit_bias")
    assert "cat" in call.error["message"]


@pytest.mark.usefixtures("first_bias_metrics")
def test_requests_succeed_with_the_bias_cache_killed(server):
    (cache,) = server.replicas("BiasCache")
    cache.kill()
    twenty_biased_requests(server, 2000)


def test_a_long_prefill_is_not_a_hang(server, faults):
    salt = faults.salt("late")
    call = Call(server, **LONG, cache_salt=salt)
    wait_for(lambda: faults.replicas(salt))
    engine = psutil.Process(faults.replicas(salt)[0])
    with pytest.raises(psutil.TimeoutExpired):
        engine.wait(7)  # past both step_timeout and stall_timeout
    faults.release(salt)
    assert call.choices() == Call(server, **LONG).choices()
    assert faults.replicas(salt) == [engine.pid]


def test_a_frozen_replica_is_replaced(server, faults, frozen):
    engine, _ = frozen
    wait_for(lambda: not survivors([engine]), 45)  # under drain_timeout, and under Serve's default of 104 s
    wait_for_two_engines(server, faults)


def test_sixteen_replies_outlive_a_killed_replica(server, faults, unbroken):
    _, replies = signal_an_engine_in_mid_reply(server, faults, signal.SIGKILL)
    assert replies == unbroken


def test_a_broken_engine_is_replaced_and_its_reply_goes_on(server, faults):
    expected = Call(server, **LONG).choices()
    for fault in ("hang", "raise"):  # the second finds one engine up, and waits for a replacement
        salt = faults.salt(fault)
        assert Call(server, **LONG, cache_salt=salt).choices() == expected
        broken, _ = faults.replicas(salt)
        wait_for(lambda pid=broken: not psutil.pid_exists(pid))


def test_a_poisonous_request_is_given_up(server, faults):
    salt = faults.salt("poison")
    call = Call(server, **LONG, cache_salt=salt).wait()
    assert call.error["code"] == "replica_failed"
    assert len(faults.replicas(salt)) == 3


@pytest.mark.usefixtures("frozen")
def test_metrics_and_logs_tell_what_happened_and_no_secret(server):
    wait_for(lambda: status(server, "/ready") == 200)
    call = Call(server, **LONG).wait()
    wait_for(lambda: call.headers["x-sameseed-request-id"] in server.log)
    wait_for(
        lambda: (
            server.metric("time_to_first_token_seconds_count") and server.metric("generation_tokens_total")
        )
    )
    assert server.metric("resumes_total") > 0
    assert "is resumed on replica" in server.log
    assert " resumptions=1" in server.log
    for secret in (KEY, SECRET_PROMPT):
        assert secret not in server.log + json.dumps(server.metrics())


def test_sigterm_finishes_open_replies_refuses_new_ones_and_leaves_no_process(server, faults):
    expected, salt = Call(server, **LONG).choices(), faults.salt("held")
    call = Call(server, **LONG, cache_salt=salt).begun()
    processes = server.processes()
    server.process.terminate()
    wait_for(lambda: status(server, "/ready") == 503)
    refused = Call(server, **LONG).wait()
    assert (refused.status, refused.headers["retry-after"], refused.error["code"]) == (503, "5", "stopping")
    triton = Call(server, path="/v2/models/ensemble/generate", prompt=None, text_input="Hello").wait()
    assert (triton.status, triton.error) == (503, refused.error["message"])
    faults.release(salt)
    assert call.choices() == expected
    assert server.process.wait(90) == 0
    assert survivors(processes) == []
