"""How outputs are grouped into messages, by the mailbox and the engine's thread, in simulated time."""

import asyncio
import threading
from unittest.mock import Mock, call

import pytest

from sameseed.core.messages import Failure, Finish, Output, Request
from sameseed.deployments.calls import Submission
from sameseed.deployments.engine import engine_thread, mailbox
from sameseed.deployments.engine.engine_thread import EngineThread
from sameseed.deployments.engine.mailbox import Mailbox
from tests.deployments.clock import Clock

END = Finish("length")


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(mailbox, "time", clock)
    monkeypatch.setattr(engine_thread, "time", clock)
    return clock


def mailbox_for(ids="a", serial=0, metrics=None, **delivery):
    requests = [Request(id=name, prompt=(1,), seed=1, max_tokens=9) for name in ids]
    return Mailbox(serial, Submission(requests=requests, **delivery), metrics or Mock())


def add(box, *tokens, index=0, **fields):
    return box.add(Output(id=f"0.{index}", tokens=list(tokens), **fields))


def test_calls_with_the_same_ids_have_different_ids_in_the_engine():
    assert len({*mailbox_for("aa", serial=1).unfinished, *mailbox_for("aa", serial=2).unfinished}) == 4


def test_an_unstreamed_call_is_due_when_its_last_reply_ends_and_has_one_output_for_each(clock):
    box, failure = mailbox_for("ab"), Failure("no token is allowed")
    due = [add(box, 1, cached_tokens=16), add(box, 2, index=1), add(box, 3, finish=END)]
    assert [*due, add(box, index=1, failure=failure)] == [False, False, False, True]
    a, b = (
        Output(id="a", tokens=[1, 3], cached_tokens=16, finish=END),
        Output(id="b", tokens=[2], failure=failure),
    )
    assert (clock.run(box.take(5)), clock.now) == (([[a, b]], False), 0)


def test_a_heartbeat_carries_the_tokens_so_far_for_failover_to_resume_from(clock):
    async def scenario(box):
        add(box, 1), add(box, 2)
        return [await box.take(5), await box.take(5)]

    assert clock.run(scenario(mailbox_for())) == [([[Output(id="a", tokens=[1, 2])]], True), ([], True)]
    assert clock.now == 10


def test_a_heartbeat_does_not_cut_an_interval_short(clock):
    box = mailbox_for(stream=True, interval=3)
    assert (add(box, 1), box.seal(), add(box, 2)) == (True, True, False)
    assert clock.run(box.take(5)) == ([[Output(id="a", tokens=[1])]], True)


def test_a_wake_up_ends_one_wait_only(clock):
    async def scenario(box):
        asyncio.get_running_loop().call_later(2, box.due.set)
        return [clock.now for _ in range(2) if await box.take(5)]

    assert clock.run(scenario(mailbox_for())) == [2, 7]


def test_each_reply_reports_its_latencies_once(clock):
    clock.now = 100
    box = mailbox_for(metrics=(metrics := Mock()))
    for clock.now, finish in [(102, None), (103, None), (107, END)]:
        add(box, 1, 1, finish=finish)
    assert metrics.mock_calls == [call.first_token(2), call.finished("length", 6, 2, 7)]


class CountingEngine:
    """Each step takes 1/64 s of simulated time, and gives each sequence its next number as a token."""

    def __init__(self, clock, length):
        self.clock, self.length = clock, length
        self.counts, self.cancelled = {}, []
        self.all_queued = threading.Event()  # so that the first step has every sequence

    @property
    def idle(self):
        return not self.counts

    def stats(self):
        return None

    def submit(self, name):
        self.all_queued.wait()
        self.counts[name] = 0

    def cancel(self, name):
        self.cancelled.append(name)
        del self.counts[name]

    def step(self):
        self.clock.now += 1 / 64
        outputs = [
            Output(id=name, tokens=[count], finish=END if count + 1 == self.length else None)
            for name, count in self.counts.items()
        ]
        self.counts = {output.id: output.tokens[0] + 1 for output in outputs if not output.last}
        return outputs


async def finished(box):
    """All of a call's batches, read only after the last: as late as an event loop could be."""
    async with asyncio.timeout(60):
        while box.unfinished:
            await box.due.wait()
            box.due.clear()
    return (await box.take(0))[0]


def chunk_sizes(clock, length, streams=1, message_rate=64, **delivery):
    async def scenario():
        engine, boxes = (
            CountingEngine(clock, length),
            [mailbox_for(serial=n, **delivery) for n in range(streams)],
        )
        thread = EngineThread(engine, message_rate, on_crash=Mock())
        for box in boxes:
            thread.submit(box, list(box.unfinished))
        engine.all_queued.set()
        return [await finished(box) for box in boxes]

    batches, *others = asyncio.run(scenario())
    assert others == [batches] * (streams - 1)
    assert [token for (output,) in batches for token in output.tokens] == list(range(length))
    return [len(output.tokens) for (output,) in batches]


@pytest.mark.parametrize(
    ("streams", "sizes"),
    [
        pytest.param(1, [4] * 32, id="not more often than every 50 ms"),
        pytest.param(32, [28, 32, 32, 32, 4], id="message_rate is shared"),
        pytest.param(128, [60, 64, 4], id="at least every second"),
    ],
)
def test_streams_get_four_single_tokens_and_then_groups_that_grow_with_the_load(clock, streams, sizes):
    assert chunk_sizes(clock, 132, streams, stream=True) == [1, 1, 1, 1, *sizes]


@pytest.mark.parametrize(("interval", "sizes"), [(1, [1] * 20), (8, [1, 8, 8, 3]), (99, [1, 19])])
def test_an_interval_overrides_that_after_the_first_token(clock, interval, sizes):
    assert chunk_sizes(clock, 20, stream=True, interval=interval) == sizes


def test_an_unstreamed_reply_is_one_message(clock):
    assert chunk_sizes(clock, 200) == [200]


def test_cancelling_stops_only_that_calls_sequences_and_is_harmless_after_its_end(clock):
    async def scenario(engine, crashed):
        thread = EngineThread(engine, 64, on_crash=crashed)
        left, stayed, later = mailbox_for("ab"), mailbox_for(serial=1), mailbox_for(serial=2)
        thread.submit(left, list(left.unfinished))
        thread.submit(stayed, list(stayed.unfinished))
        thread.cancel(left)
        engine.all_queued.set()
        batches = await finished(stayed)
        thread.cancel(stayed), thread.cancel(left)
        thread.submit(later, list(later.unfinished))
        return batches, await finished(later)

    engine, crashed = CountingEngine(clock, 3), Mock()
    assert asyncio.run(scenario(engine, crashed)) == ([[Output(id="a", tokens=[0, 1, 2], finish=END)]],) * 2
    assert (engine.cancelled, crashed.called) == (["0.0", "0.1"], False)


def test_a_step_is_timed_while_it_runs_and_an_error_in_it_is_reported(clock):
    async def scenario():
        def step():
            clock.now += 70
            seen.append(thread.seconds_in_this_step)
            raise RuntimeError

        engine, box, crashed, seen = CountingEngine(clock, 3), mailbox_for(), threading.Event(), []
        engine.step = step
        thread = EngineThread(engine, 64, on_crash=crashed.set)
        clock.now += 500  # idle time does not count
        seen.append(thread.seconds_in_this_step)
        thread.submit(box, list(box.unfinished))
        engine.all_queued.set()
        return crashed.wait(60), seen

    assert asyncio.run(scenario()) == (True, [0, 70])
