"""Planning a step while the one before runs. The CPU computes at once, but the host learns of it as late."""

import threading

import msgspec
import pytest

from sameseed.core.errors import RequestError
from sameseed.frontend.grammar.grammar import from_regex
from sameseed.workers.scheduling import restrictions
from sameseed.workers.steps import ForwardPlan, SamplerPlan
from tests.support.engines import answer, assert_nothing_held, bias, request, resized

PENALISED = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "logprobs": 2}
NEIGHBOUR = request([4, 5], "neighbour", max_tokens=30, **PENALISED)


def overlapping(engine, **sizes):
    """Also the forward plans that it runs. Every plan goes through bytes, as if to another process."""
    engine, plans = resized(engine, overlap=True, **sizes), []
    forward, sample = engine.runner.forward, engine.runner.sample

    def sent(plan, kind):
        return msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=kind)

    engine.runner.forward = lambda plan: (plans.append(plan), forward(sent(plan, ForwardPlan)))
    engine.runner.sample = lambda plan: sample(sent(plan, SamplerPlan))
    return engine, plans


def tokens_fed_on_the_device(plans):
    return sum(chunk.sampled_row is not None for plan in plans for chunk in plan.chunks)


def assert_same_as_alone(engine, requests, outputs):
    assert [answer(each) for each in outputs] == [answer(resized(engine).complete([r])[0]) for r in requests]


def finish(engine, outputs=()):
    whole = {output.id: output for output in outputs}
    while not engine.idle:
        for output in engine.step():
            if whole.setdefault(output.id, output) is not output:
                whole[output.id].extend(output)
    assert_nothing_held(engine)
    return whole


def test_a_reply_that_runs_to_its_length_wastes_no_token(engine):
    overlapped, plans = overlapping(engine)
    filling = request([3] * 500, max_tokens=12, bias=bias(engine, {7: 2}), **PENALISED)
    assert_same_as_alone(engine, [filling], overlapped.complete([filling]))
    assert tokens_fed_on_the_device(plans) == 11


def test_a_stop_drops_the_step_in_flight_and_its_slot_serves_the_next(engine):
    stopping = request([3], "stopping", bias=bias(engine, {7: 100}), stop_token_ids=(7,), min_tokens=3)
    overlapped, plans = overlapping(engine, slots=1)
    outputs = overlapped.complete([stopping, NEIGHBOUR])
    assert_same_as_alone(engine, [stopping, NEIGHBOUR], outputs)
    assert (outputs[0].finish.reason, len(outputs[0].tokens)) == ("stop", 4)
    assert tokens_fed_on_the_device(plans) == 4 + 29


def test_a_cancelled_requests_token_does_not_reach_the_next_with_its_id(engine):
    overlapped, _ = overlapping(engine)
    overlapped.submit(overlapped.prepare(request([3], "neighbour", bias=bias(engine, {7: 100}))))
    assert [len(overlapped.step()) for _ in range(3)] == [0, 1, 1]
    overlapped.cancel("neighbour")
    assert_nothing_held(overlapped)
    assert_same_as_alone(engine, [NEIGHBOUR], overlapped.complete([NEIGHBOUR]))


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_preemption_drops_the_token_in_flight_and_it_is_sampled_again(engine, prefix_cache):
    requests = [request([n] * 20, str(n), seed=n, max_tokens=100, **PENALISED) for n in range(3, 11)]
    overlapped, plans = overlapping(engine, pages=32, prefix_cache=prefix_cache)
    assert_same_as_alone(engine, requests, overlapped.complete(requests))
    assert overlapped.stats().preemptions > 0
    assert tokens_fed_on_the_device(plans) > 700
    assert_nothing_held(overlapped)


def test_a_page_that_ends_in_a_token_in_flight_is_cached_under_that_token(engine):
    overlapped, _ = overlapping(engine)
    (first,) = overlapped.complete([request([3] * 10, max_tokens=30)])
    second_turn = request([3] * 10 + first.tokens, logprobs=1)
    (second,) = overlapped.complete([second_turn])
    assert second.cached_tokens == 32
    assert_same_as_alone(engine, [second_turn], [second])


def test_a_prompts_logprobs_are_gathered_once_each(engine):
    scored = [request(range(3, 300), str(count), max_tokens=count, prompt_logprobs=1) for count in (0, 2)]
    assert_same_as_alone(engine, scored, overlapping(engine)[0].complete(scored))


def test_a_grammar_sees_the_latest_token_and_still_overlaps(engine, monkeypatch):
    monkeypatch.setattr(restrictions, "SLOW_SECONDS", float("inf"))
    held = request([3], grammar=from_regex("([a-f][0-9]){40}", "regex"), max_tokens=20)
    overlapped, plans = overlapping(engine)
    assert_same_as_alone(engine, [held], overlapped.complete([held]))
    assert tokens_fed_on_the_device(plans) == 19


def test_a_grammar_that_fails_after_the_forward_pass_fails_alone(engine):
    overlapped, _ = overlapping(engine)
    failing = overlapped.prepare(request([3], "failing"))
    overlapped.submit(failing)
    overlapped.submit(overlapped.prepare(NEIGHBOUR))
    overlapped.step()

    def fail():
        raise RequestError("too complex")

    failing.rules.restrictions = fail
    outputs = finish(overlapped)
    assert (len(outputs["failing"].tokens), outputs["failing"].failure.message) == (1, "too complex")
    assert_same_as_alone(engine, [NEIGHBOUR], [outputs["neighbour"]])


def test_a_slow_grammar_does_not_hold_up_the_sampler(engine, monkeypatch):
    monkeypatch.setattr(restrictions, "SLOW_SECONDS", -1)
    held = request([3], "held", grammar=from_regex("[a-z]{40}", "regex"))
    overlapped, _ = overlapping(engine)
    sequence, release = overlapped.prepare(held), threading.Event()
    overlapped.submit(sequence)
    overlapped.step()
    compute = sequence.rules.restrictions
    sequence.rules.restrictions = lambda: release.wait(60) and compute()

    overlapped.submit(overlapped.prepare(request([4], "free", max_tokens=5)))
    outputs = [output for _ in range(7) for output in overlapped.step()]
    assert [output.id for output in outputs] == ["held"] + ["free"] * 5
    release.set()
    assert_same_as_alone(engine, [held], [finish(overlapped, outputs[:1])["held"]])


def test_a_row_with_no_token_feeds_no_bad_id_to_the_next_step(engine):
    only_the_end = bias(engine, {token: -100 for token in range(engine.vocabulary.size) if token != 2})
    requests = [request([3], "stuck", bias=only_the_end, min_tokens=1), NEIGHBOUR]
    overlapped, _ = overlapping(engine)
    for each in requests:
        overlapped.submit(overlapped.prepare(each))
    outputs = overlapped.step() + overlapped.step()
    assert overlapped.runner._forward_inputs.operands(2, 2).batch.tokens.tolist() == [0, outputs[1].tokens[0]]
    assert_same_as_alone(engine, requests, finish(overlapped, outputs).values())
