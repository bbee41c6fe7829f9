"""What windows and recurrent states hold, when they hit the prefix cache, and how they are sized."""

import random
from functools import cache

import pytest

from harness.families import tiny_family
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.kernels.operands import pages_for
from sameseed.workers import machine
from sameseed.workers.check.suites import CPU_PROMPT, check_replies
from sameseed.workers.running.sizing import choose_sizes, step_bytes
from tests.support.engines import answer, assert_nothing_held, load, request, resized

HYBRID, MIXED_WINDOWS, ONLY_WINDOWS = "qwen3.5", "gemma4-small", "mistral"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cache(lambda name: load(tiny_family(tmp_path_factory.mktemp(name), name), kv_cache_tokens=4096))


def text(seed, length):
    return random.Random(seed).choices(range(10, 300), k=length)


def served(engine, prompt, max_tokens=1):
    """The output, checked against that of an engine without a prefix cache."""
    asked = request(prompt, max_tokens=max_tokens, logprobs=2)
    (output,), (fresh,) = (each.complete([asked]) for each in (engine, resized(engine, prefix_cache=False)))
    assert answer(output) == answer(fresh)
    assert_nothing_held(engine)
    return output


@pytest.mark.parametrize("name", [HYBRID, MIXED_WINDOWS, ONLY_WINDOWS])
@pytest.mark.parametrize("sizes", [{}, {"overlap": True}, {"speculate": 3}], ids=str)
def test_a_second_turn_starts_at_the_last_full_page_of_the_first(model, name, sizes):
    engine, prompt = resized(model(name), **sizes), text(0, 100)
    reply = served(engine, prompt, max_tokens=45).tokens
    assert served(engine, prompt + reply + text(1, 30)).cached_tokens == 144


@pytest.mark.parametrize("name", [HYBRID, MIXED_WINDOWS])
def test_a_second_turn_hits_though_the_template_rewrites_the_end_of_the_first(model, name):
    engine, prompt = (
        resized(model(name), spare_states=1, slots=3, window_pages=12, step_tokens=32),
        text(0, 98),
    )
    served(engine, prompt, max_tokens=300)
    assert served(engine, prompt[:-4] + text(1, 30)).cached_tokens == 80


def test_a_state_is_kept_where_two_prompts_part(model):
    engine, system = resized(model(HYBRID)), text(0, 70)
    assert [served(engine, system + text(user, 60)).cached_tokens for user in (1, 2, 3)] == [0, 0, 64]


def test_choices_of_one_prompt_follow_the_first_ones_snapshots(model):
    engine = resized(model(HYBRID), step_tokens=64)
    outputs = engine.complete([request(text(0, 400), str(n), seed=n, max_tokens=2) for n in range(4)])
    assert min(output.cached_tokens for output in outputs[1:]) >= 400 - 64


@pytest.mark.parametrize("name", [HYBRID, MIXED_WINDOWS])
def test_a_long_prompt_does_not_push_other_conversations_out(model, name):
    engine = resized(model(name), slots=1, spare_states=6, window_pages=16, step_tokens=16)
    earlier = text(0, 64)
    served(engine, earlier)
    served(engine, text(1, 500))
    assert served(engine, earlier + text(2, 9)).cached_tokens == 64


def test_a_preempted_hybrid_goes_on_from_its_snapshot(model):
    engine, computed = resized(model(HYBRID), pages=20), []
    forward = engine.runner.forward
    engine.runner.forward = lambda plan: (computed.extend(plan.chunks), forward(plan))
    requests = [request(text(n, 126), str(n), max_tokens=36 + 20 * n) for n in range(2)]
    engine.complete(requests)
    assert engine.stats().preemptions == 1
    assert (
        sum(len(chunk.tokens) for chunk in computed) <= sum(126 + each.max_tokens for each in requests) + 32
    )


@pytest.mark.parametrize("name", [MIXED_WINDOWS, ONLY_WINDOWS])
def test_a_window_holds_no_page_that_is_out_of_sight(model, name):
    engine, held = resized(model(name), step_tokens=32), []
    engine.submit(engine.prepare(request(text(0, 300), max_tokens=200)))
    while not engine.idle:
        engine.step()
        held.append(engine.scheduler.caches.pages[-1].pool.used)
    assert max(held) <= pages_for(20 + 32) + 1
    assert max(held[20:]) == pages_for(20) + 1


def cache_bytes(engine):
    """Of the tensors themselves, each counted once."""
    caches = {id(cache): cache for cache in engine.runner._caches}.values()
    return sum(part.nbytes for cache in caches for part in vars(cache).values())


@pytest.mark.parametrize("name", [HYBRID, MIXED_WINDOWS, ONLY_WINDOWS])
def test_the_check_passes_and_so_has_preempted_and_hit_the_cache(model, name):
    engine = model(name)
    findings = list(check_replies(engine.decoder, engine.vocabulary, None, CPU_PROMPT))
    assert findings
    assert [str(finding) for finding in findings if not finding.holds] == []


ALIGNED = {"head_dim": 16, "linear_value_head_dim": 16, "max_position_embeddings": 4096}  # no padding


@pytest.mark.parametrize("name", [HYBRID, MIXED_WINDOWS, ONLY_WINDOWS])
def test_the_sizing_counts_what_is_allocated_and_stays_within_the_memory(tmp_path, monkeypatch, name):
    loaded = load(tiny_family(tmp_path, name, **ALIGNED), kv_cache_tokens=4096)
    decoder, served_in = loaded.decoder, []
    for megabytes in range(1, 40):
        monkeypatch.setattr(machine, "memory_bytes", lambda size=megabytes << 19: size)
        try:
            sizes = choose_sizes(Settings(step_tokens=32), decoder, 4096)
        except SetupError:
            assert not served_in
            continue
        served_in.append(sizes)
        counted = sum(size * sizes.cache_size(kind) for kind, size in decoder.cache_bytes.items())
        assert counted == cache_bytes(resized(loaded, **vars(sizes)))
        assert counted + step_bytes(decoder, sizes) + decoder.weight_bytes <= megabytes << 19
    if name == HYBRID:
        assert served_in[0].spare_states < served_in[-1].spare_states
    else:  # a context needs less than a whole context of windowed pages
        assert served_in[0].cache_size(20) < pages_for(4096) / 2
    (output,) = resized(loaded, **vars(served_in[0])).complete([request(text(0, 4090), max_tokens=6)])
    assert len(output.tokens) == 6


def test_large_states_lower_the_default_number_of_slots_but_not_a_chosen_one(tmp_path, monkeypatch):
    heads = {"linear_key_head_dim": 256, "linear_value_head_dim": 256}
    decoder = load(tiny_family(tmp_path, HYBRID, **heads), max_slots=1).decoder
    monkeypatch.setattr(machine, "memory_bytes", lambda: 20 * decoder.cache_bytes[None])
    slots = choose_sizes(Settings(), decoder, 512).slots
    assert 1 < slots < 10
    with pytest.raises(SetupError, match=f"autoscaler counts on 32 slots.*set max_slots to {slots}$"):
        choose_sizes(Settings(max_replicas=2), decoder, 512)
    assert choose_sizes(Settings(max_replicas=2, max_slots=slots), decoder, 512).slots == slots
    with pytest.raises(SetupError, match="max_slots 32 and step_tokens 256 take"):
        choose_sizes(Settings(max_slots=32), decoder, 512)
    with pytest.raises(SetupError, match=f"kv_cache_tokens, or max_slots, since each of the {slots} has"):
        choose_sizes(Settings(kv_cache_tokens=2**20), decoder, 512)
