"""Failover and admission as the caller sees them, with scripted replicas and simulated time."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import grpc
import pytest
from ray.exceptions import ActorDiedError, ActorUnavailableError, OutOfMemoryError, TaskCancelledError

from sameseed.core.errors import RequestError
from sameseed.core.messages import Failure, Request
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments.calls import OutputBatches, Submission, planning_digest
from sameseed.deployments.client import attempts, cluster_backend, generation
from sameseed.deployments.cluster import rollout
from sameseed.frontend.service.backend import History
from tests.deployments.clock import Clock
from tests.deployments.scripted import SILENCE, Handle, Replica, whole_reply

DEATHS = [
    ActorDiedError(),
    ActorUnavailableError("its node is lost", None),
    OutOfMemoryError("killed"),
    TaskCancelledError(),
    grpc.RpcError(),
    ConnectionResetError(),
    asyncio.CancelledError(),
]
DEATH = DEATHS[0]
OTHER_EDITION = Replica(refusal="other edition")


def request(**fields):
    return Request(**{"id": "a", "prompt": (1, 2), "seed": 7, "max_tokens": 6} | fields)


class Caller:
    """A real `ClusterBackend` in front of the replicas given."""

    def __init__(self, clock, metrics, replicas, settings):
        self.clock, self.metrics, self.handle = clock, metrics, Handle(list(replicas))
        self.backend = cluster_backend.ClusterBackend(make_settings(**settings), self.handle, Handle([]))
        self.outputs = defaultdict(list)

    @property
    def calls(self):
        return self.handle.calls

    @property
    def tried(self):
        return [call.replica for call in self.calls]

    def tokens(self, name="a"):
        return [token for output in self.outputs[name] for token in output.tokens]

    async def read(self, *requests):
        replies = await self.backend.generate(
            list(requests or [request()]), request_id="id", stream=True, interval=None
        )
        try:
            async for batch in replies:
                for output in batch:
                    self.outputs[output.id].append(output)
        finally:
            await replies.aclose()
            self.history = replies.history

    def run(self, *requests):
        self.clock.run(self.read(*requests))
        return self

    def error(self):
        with pytest.raises(RequestError) as raised:
            self.run()
        assert all(call.cancelled for call in self.calls)
        return raised.value


@pytest.fixture
def caller_of(monkeypatch):
    clock, metrics = Clock(), Mock()
    monkeypatch.setattr(attempts, "time", clock)
    monkeypatch.setattr(generation, "time", clock)
    monkeypatch.setattr(attempts, "random", SimpleNamespace(random=lambda: 0))  # ties go to the first replica
    monkeypatch.setattr(cluster_backend, "CallerMetrics", lambda: metrics)
    return lambda *replicas, **settings: Caller(clock, metrics, replicas, settings)


def test_an_unbroken_reply_takes_one_call_which_is_read_to_its_end(caller_of):
    caller = caller_of(Replica(), Replica()).run()
    assert caller.tokens() == whole_reply(request())
    assert [call.read_to_the_end for call in caller.calls] == [True]
    assert caller.metrics.resumes.inc.call_count == 0


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("fault", [*DEATHS, SILENCE], ids=lambda fault: type(fault).__name__)
def test_a_reply_goes_on_from_its_tokens_however_the_replica_is_lost(caller_of, fault, steps):
    caller = caller_of(Replica(fault, steps), Replica()).run()
    assert caller.tokens() == whole_reply(request())
    first, second = caller.calls
    assert (first.cancelled, second.replica) == (True, 1)
    assert second.submission.requests == [request(reply=tuple(caller.tokens()[:steps]))]
    assert caller.metrics.resumes.inc.call_count == (1 if steps else 0)


@pytest.mark.parametrize("steps", [0, 2])
def test_silence_is_borne_for_stall_timeout(caller_of, steps):
    caller = caller_of(Replica(SILENCE, steps), Replica(), stall_timeout=30).run()
    assert caller.clock.now == pytest.approx(30 + request().max_tokens, abs=1)


@pytest.mark.parametrize("heartbeat", [None, OutputBatches("fp", [])], ids=["preparing", "queued"])
def test_heartbeats_keep_a_call_alive_past_stall_timeout(caller_of, heartbeat):
    caller = caller_of(Replica(heartbeats=[heartbeat] * 20), Replica(), stall_timeout=3).run()
    assert (caller.tokens(), caller.tried) == (whole_reply(request()), [0])


def test_only_unfinished_requests_are_resumed_each_from_its_own_tokens(caller_of):
    requests = [request(max_tokens=2), request(id="b", seed=8), request(id="c", reply=(3, 4))]
    caller = caller_of(Replica(DEATH, 3), Replica()).run(*requests)
    resumed = {each.id: list(each.reply) for each in caller.calls[1].submission.requests}
    assert resumed == {"b": whole_reply(requests[1])[:3], "c": whole_reply(requests[2])[:5]}
    for each in requests:
        assert [*each.reply, *caller.tokens(each.id)] == whole_reply(each)


@pytest.mark.parametrize("steps", [0, 2])
def test_prompt_logprobs_and_cached_tokens_are_reported_once(caller_of, steps):
    outputs = caller_of(Replica(DEATH, steps), Replica()).run(request(prompt_logprobs=1)).outputs["a"]
    assert [(len(each.prompt_logprobs), each.cached_tokens) for each in outputs] == [(1, 1)] + [(0, 0)] * 5


def test_the_history_has_the_first_replicas_times_and_counts_the_resumptions(caller_of):
    queued = Replica(DEATH, 2, heartbeats=[OutputBatches("fp", [])] * 4)
    history = caller_of(queued, Replica(DEATH, 1), Replica()).run().history
    assert history == History(submitted_at=0, started_at=4, first_output_at=5, resumptions=2)


def test_a_resumed_call_asks_for_the_fingerprint_only_and_skips_the_queue_limit(caller_of):
    first, second = (call.submission for call in caller_of(Replica(DEATH, 1), Replica()).run().calls)
    assert (bool(first.edition), first.fingerprint, first.skip_queue_limit) == (True, None, False)
    assert (second.edition, second.fingerprint, second.skip_queue_limit) == (None, "fp", True)


def test_a_reply_passes_over_a_replica_with_another_fingerprint(caller_of):
    caller = caller_of(Replica(DEATH, 2), Replica(fingerprint="other"), Replica()).run()
    assert (caller.tokens(), caller.tried) == (whole_reply(request()), [0, 1, 2])


def test_a_reply_fails_if_only_other_fingerprints_are_left(caller_of):
    caller = caller_of(Replica(DEATH, 2), Replica(fingerprint="other"), Replica(fingerprint="other"))
    error = caller.error()
    assert (error.status, error.code) == (503, "fingerprint_changed")
    assert (caller.tokens(), caller.tried) == (whole_reply(request())[:2], [0, 1, 2])


@pytest.mark.parametrize("heartbeats", [[], [OutputBatches("fp", [])]], ids=["unanswered", "admitted"])
def test_a_request_is_given_up_after_three_replicas_fail_without_a_token(caller_of, heartbeats):
    caller = caller_of(*[Replica(DEATH, heartbeats=heartbeats)] * 3, Replica())
    error = caller.error()
    assert (error.status, error.code, caller.tried) == (500, "replica_failed", [0, 1, 2])


def test_a_token_starts_that_count_again(caller_of):
    two_failures = [Replica(DEATH)] * 2
    caller = caller_of(*two_failures, Replica(DEATH, 1), *two_failures, Replica()).run()
    assert (caller.tokens(), len(caller.calls)) == (whole_reply(request()), 6)


def test_replicas_that_the_request_never_reached_do_not_count(caller_of):
    caller = caller_of(*[Replica(DEATH, reachable=False)] * 4, Replica()).run()
    assert (caller.tokens(), len(caller.calls)) == (whole_reply(request()), 5)


def test_other_requests_avoid_a_lost_replica_for_a_while(caller_of):
    caller = caller_of(Replica(DEATH, 1), Replica())

    async def scenario():
        for pause in (0, 0, attempts.SUSPECT_SECONDS):
            await asyncio.sleep(pause)
            await caller.read(request(max_tokens=2))

    caller.clock.run(scenario())
    assert caller.tried == [0, 1, 1, 0, 1]


@pytest.mark.usefixtures("caller_of")
def test_when_serve_cannot_reach_the_replica_chosen_and_asks_again_it_gets_another():
    attempt = attempts.Attempt(attempts.Fleet(Handle([]), stall_timeout=10), Submission(requests=[request()]))
    assert [attempt.choose(["a", "b"]) for _ in range(3)] == ["a", "b", "a"]


def test_a_call_goes_to_the_replica_with_the_fewest_sequences(caller_of):
    caller = caller_of(Replica(), Replica())

    async def scenario():
        await asyncio.gather(caller.read(request(), request(id="b")), *(caller.read() for _ in range(3)))
        await caller.read()

    caller.clock.run(scenario())
    assert caller.tried == [0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("reason", "status", "code"), [("full", 429, "overloaded"), ("other edition", 503, "updating")]
)
def test_a_refusal_reaches_the_client_once_every_replica_has_refused(caller_of, reason, status, code):
    caller = caller_of(*[Replica(refusal=reason)] * 3)
    error = caller.error()
    assert (error.status, error.code, caller.tried) == (status, code, [0, 1, 2])
    assert caller.metrics.overloads.inc.call_count == (1 if status == 429 else 0)


def test_a_bad_request_is_not_offered_to_another_replica(caller_of):
    caller = caller_of(Replica(refusal=Failure("no such token", "prompt")), Replica())
    error = caller.error()
    assert (error.status, error.message, error.param, caller.tried) == (400, "no such token", "prompt", [0])


@pytest.mark.parametrize(
    ("replicas", "settings", "status", "code"),
    [
        ([], {"replica_timeout": 40}, 503, "no_replica"),
        ([], {"request_timeout": 40}, 504, "timeout"),
        ([Replica(heartbeats=[OutputBatches("fp", [])] * 99)], {"request_timeout": 40}, 504, "timeout"),
    ],
)
def test_a_wait_ends_at_its_timeout(caller_of, replicas, settings, status, code):
    caller = caller_of(*replicas, **settings)
    error = caller.error()
    assert (error.status, error.code, len(caller.calls)) == (status, code, 1)
    assert caller.clock.now == pytest.approx(40, abs=1)


def test_requests_wait_for_a_first_replica_but_only_as_many_as_it_could_hold(caller_of):
    caller = caller_of(max_slots=1, max_queue=1, stall_timeout=3)

    async def scenario():
        asyncio.get_running_loop().call_later(60, caller.handle.replicas.append, Replica())
        errors = await asyncio.gather(*(caller.read(request(id=id)) for id in "abc"), return_exceptions=True)
        await caller.read(request(id="d"))
        return [error and error.code for error in errors]

    assert caller.clock.run(scenario()) == [None, None, "overloaded"]
    assert [caller.tokens(name) for name in "abd"] == [whole_reply(request())] * 3


@pytest.mark.parametrize(
    "replicas",
    [[], [Replica(heartbeats=[None] * 9)], [Replica()], [Replica(DEATH, 1), Replica(SILENCE)]],
    ids=["with no replica", "before admission", "in mid-reply", "while resuming"],
)
def test_a_client_that_leaves_cancels_its_call_and_starts_no_other(caller_of, replicas):
    caller = caller_of(*replicas)

    async def scenario():
        reading = asyncio.create_task(caller.read())
        await asyncio.sleep(3.5)
        reading.cancel()
        await asyncio.sleep(60)
        return reading.cancelled(), len(asyncio.all_tasks())

    assert caller.clock.run(scenario()) == (True, 1)
    assert [call.cancelled for call in caller.calls] == [True] * max(1, len(replicas))


@pytest.mark.parametrize(
    ("fields", "over_grpc"),
    [
        ({}, True),
        ({"grammar": "x" * (2 << 20)}, True),
        ({"grammar": "x" * (4 << 20)}, False),
        ({"logprobs": 1}, False),
        ({"prompt_logprobs": 0}, False),
    ],
    ids=["plain", "2 MiB", "4 MiB", "logprobs", "prompt_logprobs"],
)
def test_grpc_is_used_unless_a_message_could_exceed_its_4_mib(caller_of, fields, over_grpc):
    choices = [request(id=name, **fields) for name in "abc"]  # what they share is sent once
    assert [call.over_grpc for call in caller_of(Replica()).run(*choices).calls] == [over_grpc]


@pytest.mark.parametrize(
    ("replicas", "ready"),
    [([Replica()], True), ([], False), ([Replica(DEATH)], False), ([Replica(SILENCE)], False)],
)
def test_ready_means_that_an_engine_answers(caller_of, replicas, ready):
    caller = caller_of(*replicas)
    assert caller.clock.run(caller.backend.ready()) is ready
    assert [call.cancelled for call in caller.calls] == [True]


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        ([], (False, 0, False)),
        ([OTHER_EDITION] * 2, (False, 0, True)),
        ([OTHER_EDITION, Replica(), Replica()], (True, 2, False)),
        ([Replica(SILENCE), Replica(DEATH), Replica()], (True, 1, False)),
        ([Replica(SILENCE), OTHER_EDITION], (False, 0, True)),
    ],
)
def test_probes_pass_over_engines_that_are_lost_or_of_another_edition(caller_of, replicas, expected):
    caller = caller_of(*replicas)

    async def scenario():
        backend = caller.backend
        return await backend.ready(), await backend.count_usable_engines(), await backend.superseded()

    assert caller.clock.run(scenario()) == expected
    assert {call.submission.edition for call in caller.calls} == {planning_digest(make_settings())}


def test_in_an_update_a_full_queue_is_still_a_429(caller_of):
    assert caller_of(Replica(refusal="full"), OTHER_EDITION).error().code == "overloaded"


@pytest.mark.parametrize(
    ("status", "trigger", "states", "ready"),
    [
        ("HEALTHY", "DOWNSCALE_COMPLETED", {}, True),
        ("UNHEALTHY", "HEALTH_CHECK_FAILED", {"STARTING": 1}, True),
        ("UNHEALTHY", "REPLICA_STARTUP_FAILED", {"STARTING": 1}, False),
        ("DEPLOY_FAILED", "REPLICA_STARTUP_FAILED", {"RUNNING": 1}, True),
        ("DEPLOY_FAILED", "HEALTH_CHECK_FAILED", {"STOPPING": 1}, False),
    ],
)
def test_a_service_that_scales_to_zero_is_not_woken_and_is_ready_unless_no_engine_can_start(
    caller_of, monkeypatch, status, trigger, states, ready
):
    engines = SimpleNamespace(status=status, status_trigger=trigger, replica_states=states)
    monkeypatch.setattr(rollout, "engine_status", AsyncMock(return_value=engines))
    caller = caller_of(min_replicas=0, max_replicas=1)
    assert (caller.clock.run(caller.backend.ready()), caller.calls) == (ready, [])


@pytest.mark.parametrize(
    "replicas", [[], [Replica()], [Replica(SILENCE, 1)]], ids=["queued", "running", "stalled"]
)
def test_a_drain_ends_an_open_reply_at_its_deadline(caller_of, replicas):
    caller = caller_of(*replicas)

    async def scenario():
        asyncio.get_running_loop().call_later(1.5, caller.backend.drain.begin, 2)
        await caller.read()

    with pytest.raises(RequestError, match="within drain_timeout") as raised:
        caller.clock.run(scenario())
    assert (raised.value.status, raised.value.code, caller.clock.now) == (503, "stopping", pytest.approx(3.5))
    assert [call.cancelled for call in caller.calls] == [True]


def test_in_a_drain_an_open_reply_still_fails_over_and_a_new_one_is_refused(caller_of):
    caller = caller_of(Replica(DEATH, 3), Replica())

    async def scenario():
        asyncio.get_running_loop().call_later(1.5, caller.backend.drain.begin, 20)
        await caller.read()
        assert not await caller.backend.ready()
        await caller.read(request(id="b"))

    with pytest.raises(RequestError, match="takes no new requests"):
        caller.clock.run(scenario())
    assert (caller.tokens(), caller.tried) == (whole_reply(request()), [0, 1])
