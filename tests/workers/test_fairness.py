"""No request keeps the others waiting. Waits are counted in steps."""

from collections import defaultdict

import pytest

from tests.support.engines import answer, assert_nothing_held, request, resized

LONG = [3 + n % 200 for n in range(480)]


class Run:
    """Notes the steps in which each sequence got a token."""

    def __init__(self, engine, **sizes):
        self.engine, self.steps, self.computed = resized(engine, **sizes), 0, 0
        self.requests, self.outputs, self.token_steps = [], {}, defaultdict(list)
        forward = self.engine.runner.forward

        def count_and_forward(plan):
            self.computed += sum(len(chunk.tokens) for chunk in plan.chunks)
            forward(plan)

        self.engine.runner.forward = count_and_forward

    def submit(self, *requests):
        for each in requests:
            self.submit_choices([each])

    def submit_choices(self, requests):
        self.requests += requests
        for sequence in self.engine.prepare_all(requests):
            self.engine.submit(sequence)

    def step(self):
        self.steps += 1
        for output in self.engine.step():
            self.token_steps[output.id].append(self.steps)
            if self.outputs.setdefault(output.id, output) is not output:
                self.outputs[output.id].extend(output)

    def finish(self):
        while not self.engine.idle:
            self.step()
        assert_nothing_held(self.engine)
        alone = resized(self.engine, slots=1, prefix_cache=False, overlap=False)
        assert [answer(self.outputs[each.id]) for each in self.requests] == list(
            map(answer, alone.complete(self.requests))
        )


def choices(group, count, prompt=(5, 6, 7), max_tokens=20):
    return [request(prompt, f"{group}-{n}", seed=n, max_tokens=max_tokens, logprobs=1) for n in range(count)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prompt_logprobs", [None, 1])
def test_a_short_request_passes_a_long_prompt_and_then_gets_a_token_in_every_step(
    engine, overlap, prompt_logprobs
):
    run = Run(engine, step_tokens=32, overlap=overlap)
    run.submit(request(LONG, "long", prompt_logprobs=prompt_logprobs))
    run.step()
    run.submit(request([4] * 9, "short", max_tokens=8))
    run.finish()
    assert run.token_steps["short"] == list(range(2 + overlap, 10 + overlap))
    assert run.token_steps["long"][0] <= len(LONG) / 32 + 3 + overlap


def test_a_long_prompt_advances_under_an_endless_stream_of_short_ones(engine):
    run = Run(engine, step_tokens=32)
    run.submit(request(LONG, "long"))
    for step in range(len(LONG) // 8):
        run.submit(*(request([4 + step, n] * 3, f"{step}-{n}", max_tokens=1) for n in range(6)))
        run.step()
    assert "long" in run.outputs
    assert run.engine.stats().waiting > 0
    run.finish()


def test_a_next_turn_counts_as_short_when_its_history_is_cached(engine):
    run = Run(engine, step_tokens=32)
    run.engine.complete([request(LONG)])
    run.submit(request([9] * 300, "older"), request([8] * 200, "old"), request([*LONG, 4, 4], "next turn"))
    run.finish()
    assert run.token_steps["next turn"][0] == 1


def test_prompts_that_arrive_together_compute_their_common_start_once(engine):
    run = Run(engine, step_tokens=64)
    run.submit(*(request(LONG + [n] * (9 - n), str(n), max_tokens=1) for n in range(3, 8)))
    run.finish()
    assert run.computed < 1.25 * len(LONG)


def test_choices_that_wait_for_their_prompt_evict_nothing_from_the_cache(engine):
    run, earlier = Run(engine, step_tokens=32, pages=64), request([9] * 400)
    run.engine.complete([earlier])
    run.submit_choices(choices("many", 4, LONG[:200], max_tokens=2))
    run.finish()
    assert run.engine.complete([earlier])[0].cached_tokens == 384


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("scarce", [{"slots": 4}, {"slots": 32, "pages": 12}], ids=["slots", "pages"])
def test_a_request_with_no_slot_takes_one_from_a_request_with_several(engine, overlap, scarce):
    run = Run(engine, overlap=overlap, **scarce)
    run.submit_choices(choices("many", 16))
    for _ in range(3):
        run.step()
    assert run.engine.stats().waiting > 0
    run.submit(request([4], "short", max_tokens=5))
    run.finish()
    assert run.token_steps["short"] == list(range(4 + overlap, 9 + overlap))


def test_a_requests_only_slot_is_not_taken(engine):
    run = Run(engine, slots=2)
    run.submit_choices(choices("a", 3))
    run.submit_choices(choices("b", 3))
    run.step()
    run.submit(request([4], "late"))
    run.finish()
    assert run.engine.stats().preemptions == 0


def test_free_slots_go_to_the_request_with_the_fewest(engine):
    run = Run(engine, slots=6)
    for group, count in {"a": 9, "b": 9, "c": 1}.items():
        run.submit_choices(choices(group, count))
    run.step()
    assert sorted(run.outputs) == ["a-0", "a-1", "a-2", "b-0", "b-1", "c-0"]
    run.finish()


def test_a_prompt_that_waits_for_pages_is_passed_by_a_short_one_and_takes_the_next_turn(engine):
    run = Run(engine, slots=8, pages=32)
    run.submit_choices(choices("many", 32, [9] * 250, max_tokens=6))
    run.step()
    run.submit(request(LONG[:400], "long", max_tokens=2), request([4], "short", max_tokens=2))
    run.finish()
    first = {name: steps[0] for name, steps in run.token_steps.items()}
    assert first["short"] == 2
    assert first["long"] < first["many-9"]
    assert run.steps < 32 * 6 / 3


def test_a_prompt_that_waits_for_pages_starts_under_an_endless_stream_of_short_ones(engine):
    run = Run(engine, slots=8, pages=32)
    for step in range(30):
        run.submit(request([4 + step], str(step), max_tokens=4))
        if step == 2:
            run.submit(request(LONG, "long", max_tokens=2))
        run.step()
    assert run.token_steps["3"][0] < run.token_steps["long"][0] < 30
    run.finish()
