"""One request, one answer: random traffic on random engines, against each request run alone."""

import random
from collections import Counter
from dataclasses import replace

import msgspec
import pytest
import torch

from harness.families import tiny_family
from harness.traffic import run_traffic
from sameseed.core.messages import Reasoning
from sameseed.frontend.grammar.grammar import from_regex
from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.operands import Watermark, pages_for
from sameseed.workers.engine import Engine
from sameseed.workers.running.sizing import buckets
from tests.support.engines import answer, assert_nothing_held, bias, load, record_logits, request, resized

CONTEXT = 352  # past the first block of keys


def random_request(pick, name, engine, stems):
    size = engine.vocabulary.size
    stem = pick.choice(stems)
    prompt = stem[: pick.choice([1, 16, 17, 32, pick.randint(1, len(stem))])]
    prompt += pick.choices(range(size), k=pick.choice([0, 0, 1, 20]))
    max_tokens = pick.randint(1, min(60, CONTEXT - len(prompt)))
    # A few favoured tokens make replies repeat, so that drafts are accepted and endings fall among them.
    favoured = dict.fromkeys(range(70, 70 + pick.choice([1, 2, 3])), 12)
    choices = {
        "temperature": [0, 0.3, 1, 1.5],
        "top_k": [0, 0, 1, 7],
        "top_p": [1, 1, 0.8],
        "min_p": [0, 0, 0.05],
        "repetition_penalty": [1, 1.2],
        "repetition_scope": ["all", "reply"],
        "frequency_penalty": [0, 0.2],
        "presence_penalty": [0, -0.5],
        "watermarking": [False, True],
        "bias": [None, bias(engine, favoured), bias(engine, favoured), bias(engine, {2: 6, 5: -100})],
        "min_tokens": [0, pick.randint(0, max_tokens)],
        "ignore_eos": [False, True],
        "stop": [(), (engine.vocabulary.decode(pick.choices(list(favoured), k=6)),)],
        "stop_token_ids": [(), (), (71,)],
        "bad_words": [(), (), (engine.vocabulary.decode([70, 71, 70]),)],
        "grammar": [None, None, None, from_regex("[a-h]{5,50}", "regex")],
        "reasoning": [None, None, Reasoning(start=(0,), end=(1, 90), opened=True, max_tokens=5)],
        "logprobs": [None, 0, 5],
        "prompt_logprobs": [None, None, None, 2],
        "cache_salt": [None, None, "x"],
    }
    settings = {field: pick.choice(options) for field, options in choices.items()}
    seed = pick.getrandbits(64)
    return request(
        prompt, name, seed=seed, max_tokens=max_tokens, processed_logprobs=seed % 2 == 1, **settings
    )


def random_engine(pick, solo, requests, crowded):
    longest = max(len(each.prompt) + each.max_tokens for each in requests)
    sizes = replace(
        solo.sizes,
        slots=pick.choice([1, 3, 8, 16]),
        step_tokens=pick.choice([3, 16, 50, 1024]),
        pages=pages_for(longest) + pick.choice([0, 0, 1, 2, 5, 200]),
        prefix_cache=pick.random() < 0.8,
        speculate=pick.choice([0, 0, 2, 5]),
        cheap_tokens=pick.choice([8, 128]),
    )
    graphs = pick.choice([(), buckets(sizes.rows), buckets(sizes.step_tokens), solo.sizes.graphs])
    sizes = replace(sizes, graphs=graphs, overlap=not sizes.speculate and pick.random() < 0.7)
    if crowded:  # chance alone seldom preempts a sequence whose step is in flight
        sizes = replace(sizes, slots=16, pages=pages_for(longest), step_tokens=50, speculate=0, overlap=True)
    tight = sizes.most_pages(min(filter(None, solo.decoder.cache_bytes), default=0)) + pick.choice(
        [0, 3, 200]
    )
    sizes = replace(sizes, window_pages=tight, spare_states=pick.choice([1, 4, 40]))
    decoder = replace(solo.decoder, kernels=NumbaKernels(threads=pick.choice([1, 2, 5])))
    engine = Engine(decoder, solo.vocabulary, sizes, solo.watermark)
    for cache in engine.runner._caches:  # so that reading what was never written shows
        for part in vars(cache).values():
            part.fill_(torch.nan)
    return engine


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral", "gemma4-small", "qwen3-next"])
def test_every_reply_and_its_logits_equal_the_solo_run(tmp_path, family):
    loaded, seen = load(tiny_family(tmp_path, family), max_model_len=CONTEXT), Counter()
    for seed in range(60):
        if seed >= 16 and min(seen.values()) >= 3:  # every event has happened
            break
        pick = random.Random(f"{family} {seed}")
        loaded.watermark = Watermark((42, 43), 2**30, pick.choice([1, 4]), seed % 2 == 0, 8192, seed % 4 == 1)
        solo = resized(loaded, slots=1, pages=pages_for(CONTEXT), prefix_cache=False, step_tokens=1024)
        stems = [
            pick.choices(range(solo.vocabulary.size), k=length) for length in (20, 40, pick.choice([40, 300]))
        ]
        requests = [random_request(pick, str(index), solo, stems) for index in range(16)]
        engine = random_engine(pick, solo, requests, crowded=seed % 3 == 2)
        solo_logits, logits = record_logits(solo), record_logits(engine)

        outputs = run_traffic(pick, engine, requests)

        assert_nothing_held(engine)
        for each in filter(lambda each: each.id in outputs, requests):
            (expected,), got = solo.complete([each]), outputs[each.id]
            if got.last:
                assert answer(got) == answer(expected), (seed, each)
            assert got.tokens == expected.tokens[: len(got.tokens)], (seed, each)
            for position, row in solo_logits[each.id].items():
                if position < len(each.prompt) + len(got.tokens) - 1:
                    assert torch.equal(logits[each.id][position], row), (seed, each, position)
            seen.update(
                cancelled=not got.last,
                marked=got.watermarked,
                accepted=got.accepted_drafts,
                rejected=got.rejected_drafts,
                stopped_while_drafting=bool(
                    got.accepted_drafts and got.finish and got.finish.reason == "stop"
                ),
            )
        seen.update(preemptions=engine.stats().preemptions, cached=engine.stats().cached_tokens)
        seen.update(preempted_in_overlap=engine.sizes.overlap * engine.stats().preemptions)
    assert min(seen.values()) >= 3, seen


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_a_reply_cut_anywhere_continues_exactly(tmp_path, family):
    engine = load(tiny_family(tmp_path, family), kv_cache_tokens=2048)
    engine.watermark = Watermark((42, 43), 2**30, 2, False, 8192, False)
    pick = random.Random(0)
    for _ in range(12):
        whole = random_request(pick, "a", engine, [list(range(5, 60))])
        fresh = resized(engine, speculate=3)
        (expected,) = fresh.complete([whole])
        cuts = range(len(expected.tokens) + 1)
        parts = [
            msgspec.structs.replace(whole, id=str(cut), reply=tuple(expected.tokens[:cut])) for cut in cuts
        ]
        for cut, rest in zip(cuts, fresh.complete(parts), strict=True):
            assert (rest.tokens, rest.logprobs) == (expected.tokens[cut:], expected.logprobs[cut:])
            assert rest.finish == expected.finish
