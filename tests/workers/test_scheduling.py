"""Slots, pages, the prefix cache and drafts."""

import math
from dataclasses import replace

import pytest

from harness.checkpoints import tiny_checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.messages import Finish
from sameseed.workers.engine import Engine
from sameseed.workers.scheduling.drafts import Drafter
from tests.support.engines import answer, assert_nothing_held, bias, load, request, resized

PROMPT = list(range(10, 60))
PENALISED = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.4, "logprobs": 2}


def alone(engine, requests):
    return [answer(resized(engine).complete([each])[0]) for each in requests]


def test_a_reused_slot_keeps_nothing_of_its_last_sequence(engine):
    requests = [
        request(PROMPT, "long", max_tokens=60, bias=bias(engine, {7: 3}), **PENALISED),
        request(PROMPT[:9], "before", bias=bias(engine, {8: 100}), min_tokens=5, top_k=1, **PENALISED),
        request([9], "after", max_tokens=30, **PENALISED),
        request([9], "plain", max_tokens=30),
    ]
    assert [answer(output) for output in resized(engine, slots=2).complete(requests)] == alone(
        engine, requests
    )


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_preempted_sequences_get_their_solo_replies(engine, prefix_cache):
    requests = [request([n] * 20, str(n), seed=n, max_tokens=100, **PENALISED) for n in range(3, 11)]
    small = resized(engine, pages=32, prefix_cache=prefix_cache)
    assert [answer(output) for output in small.complete(requests)] == alone(engine, requests)
    assert small.stats().preemptions > 0
    assert_nothing_held(small)


def test_a_sequence_can_fill_a_cache_of_one_context(engine):
    requests = [request([n] * 500, str(n), max_tokens=12) for n in (3, 4)]
    assert [len(output.tokens) for output in resized(engine, pages=32).complete(requests)] == [12, 12]


def test_full_pages_of_a_shared_prompt_are_computed_once(engine):
    outputs = resized(engine, step_tokens=20).complete([request(PROMPT, str(n), seed=n) for n in range(3)])
    assert [output.cached_tokens for output in outputs] == [0, 48, 48]
    assert len({tuple(output.tokens) for output in outputs}) == 3


def test_prefixes_are_shared_only_under_one_salt(engine):
    salts = [None, "", "a", "a", None, "\ud800"]
    cached = [engine.complete([request(PROMPT, cache_salt=salt)])[0].cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 48, 48, 0]


def test_a_page_is_shared_only_after_the_same_tokens(engine):
    engine.complete([request([5] * 16 + [6] * 16 + [7])])
    assert engine.complete([request([6] * 16 + [7])])[0].cached_tokens == 0


def test_prompt_logprobs_are_whole_after_a_cache_hit_and_in_few_rows(engine):
    scored = request(list(range(3, 300)), max_tokens=0, prompt_logprobs=1)
    first, again = (engine.complete([scored])[0] for _ in range(2))
    assert len(first.prompt_logprobs) == 296 > len(engine.runner.logits)
    assert (first.tokens, first.finish) == ([], Finish("length"))
    assert answer(again) == answer(first)


def test_equal_bias_lists_share_a_row(engine):
    lists = [{5: 1, 6: -100}, [[6, False], ["5", 1.0]], {5: 2}]
    for index, entries in enumerate(lists):
        engine.submit(engine.prepare(request([3], str(index), bias=bias(engine, entries))))
    engine.step()
    assert (engine.stats().slots_used, engine.stats().bias_rows_used) == (3, 2)


@pytest.mark.parametrize("steps", [0, 1, 6], ids=["queued", "in the prompt", "in the reply"])
def test_cancelling_frees_everything(engine, steps):
    engine = resized(engine, step_tokens=16)
    engine.submit(engine.prepare(request(PROMPT, bias=bias(engine, {5: 1}))))
    for _ in range(steps):
        engine.step()
    engine.cancel("a")
    assert_nothing_held(engine)
    assert engine.step() == []


def test_a_request_with_no_token_left_fails_alone(engine):
    only_the_end = bias(engine, {token: -100 for token in range(engine.vocabulary.size) if token != 2})
    stuck, neighbour = request([3], "stuck", bias=only_the_end, min_tokens=1), request([4])
    outputs = engine.complete([stuck, neighbour])
    assert (outputs[0].tokens, outputs[0].failure.status) == ([], 400)
    assert [answer(outputs[1])] == alone(engine, [neighbour])
    assert_nothing_held(engine)


def with_nan_for_token_9(engine, **sizes):
    (embedding,) = engine.decoder.embeddings
    table = embedding.table.matrix.data.clone()
    table.view(len(table), -1, 16)[0, :, 9] = math.nan
    poisoned = replace(embedding.table, matrix=replace(embedding.table.matrix, data=table))
    decoder = replace(engine.decoder, embeddings=[replace(embedding, table=poisoned)])
    return Engine(decoder, engine.vocabulary, replace(engine.sizes, **sizes))


def test_nan_fails_its_own_request_and_not_the_next_in_its_pages(engine):
    poisoned = with_nan_for_token_9(engine, prefix_cache=False)
    healthy = request([4], bias=bias(engine, {9: -100}), logprobs=1)
    broken, beside = poisoned.complete([request([9] * 30, "broken"), healthy])
    assert (broken.tokens, broken.failure.status) == ([], 500)
    later = poisoned.complete([healthy, request([4], "b", bias=healthy.bias, logprobs=1)])
    assert [answer(output) for output in (beside, *later)] == alone(engine, [healthy]) * 3


def test_nan_does_not_spoil_the_shared_page_before_it(engine):
    healthy = request(PROMPT[:17], bias=bias(engine, {9: -100}), logprobs=1)
    broken, beside = with_nan_for_token_9(engine).complete([request([*PROMPT[:16], 9, 3], "broken"), healthy])
    assert (broken.failure.status, beside.cached_tokens) == (500, 16)
    assert [answer(beside)] == alone(engine, [healthy])


def test_an_engine_whose_step_failed_gives_no_more_answers(engine):
    runner, engine.runner = engine.runner, None
    with pytest.raises(AttributeError):
        engine.complete([request(PROMPT)])
    engine.runner = runner
    with pytest.raises(RuntimeError, match="earlier step failed"):
        engine.complete([request(PROMPT, "b")])


def test_an_id_in_use_is_refused(engine):
    with pytest.raises(ValueError, match="'a' is in use"):
        engine.complete([request([3]), request([4])])


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e300}, {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}, {"top_k": 2**63}],
)
def test_extreme_settings_still_give_tokens(engine, extreme):
    (output,) = engine.complete([request(PROMPT, **extreme)])
    assert (len(output.tokens), output.failure) == (12, None)


@pytest.mark.parametrize(
    "wrong", [request([]), request([-1]), request([10**6]), request([3] * 501), request([3], logprobs=21)]
)
def test_a_request_that_would_overrun_a_table_is_refused(engine, wrong):
    with pytest.raises(RequestError):
        engine.prepare(wrong)


def test_padding_rows_of_the_head_are_never_sampled(tmp_path):
    engine = load(tiny_checkpoint(tmp_path, vocab_size=4000))
    (output,) = engine.complete([request([3], max_tokens=200, logprobs=5)])
    reported = [token for entry in output.logprobs for token, _ in entry.top]
    assert max(output.tokens + reported) < engine.vocabulary.size < 500


def test_one_seed_does_not_bend_different_prompts_alike(engine):
    coin = bias(engine, {token: -100 for token in range(engine.vocabulary.size) if token not in (5, 6)})
    prompts = [[3 + n // 25, 3 + n % 25] for n in range(500)]
    outputs = engine.complete(
        [request(p, str(p), seed=1, max_tokens=1, bias=coin, temperature=1e6) for p in prompts]
    )
    assert 205 < sum(output.tokens == [5] for output in outputs) < 295


def test_accepted_drafts_save_steps(engine):
    engine = resized(engine, speculate=7)
    (output,) = engine.complete([request([7] * 20, max_tokens=80, bias=bias(engine, {7: 100}))])
    # The prompt's step is too full for drafts. Then 79 tokens come 8 at a time.
    assert (output.tokens, output.accepted_drafts, engine.stats().steps) == ([7] * 80, 69, 11)


def test_a_banned_draft_is_never_accepted(engine):
    (output,) = resized(engine, speculate=4).complete([request([7] * 6, bias=bias(engine, {7: -100}))])
    assert 7 not in output.tokens
    assert output.rejected_drafts > 0


def test_a_busy_step_carries_no_drafts(engine):
    requests = [request([7] * 4, str(n), bias=bias(engine, {7: 100})) for n in range(8)]
    assert {output.accepted_drafts for output in resized(engine, speculate=4).complete(requests)} == {0}


def test_the_drafter_backs_off_after_misses_and_recovers():
    drafter, tokens = Drafter(), [1, 2, 3, 4, 5, 6, 7, 9, 1, 2, 3]
    assert drafter.propose(tokens, 8) == [4, 5, 6]
    drafter.learn(0)
    drafter.learn(0)
    assert drafter.propose(tokens, 8) == []
    assert drafter.propose([*tokens, 4], 2) == [5, 6]
