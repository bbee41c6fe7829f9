"""A grammar that is slow, or that runs into llguidance's limits, concerns its own request only."""

import random
import threading

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from harness.checkpoints import SMOL
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.tokens.masks import unpack
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.grammar.grammar import from_regex
from sameseed.workers.rules import Rules, matching
from sameseed.workers.scheduling import restrictions
from tests.support.engines import answer, assert_nothing_held, request, resized


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.of(open_checkpoint(SMOL))


def walk(vocabulary, given=(), drafting=False, limit=60):
    """Random allowed tokens, up to the first failure."""
    words = request([1], grammar=from_regex(r"(\w+\s?){1,300}", "regex"), max_tokens=99, reply=tuple(given))
    rules, tokens = Rules(words, vocabulary), list(given)
    while len(tokens) < limit:
        try:
            bans = rules.restrictions(tokens[:-4:-1] if drafting else ())[0].bans
        except RequestError:
            break
        allowed = np.flatnonzero(~unpack(bans, vocabulary.size))
        tokens.append(int(random.Random(len(tokens)).choice(allowed[allowed > 20])))
        rules.push(tokens[-1])
    return tokens


def test_a_limit_is_met_at_one_token_whatever_came_before(vocabulary, monkeypatch):
    monkeypatch.setattr(matching, "LIMITS", LLParserLimits())
    unbroken = walk(vocabulary)
    assert 5 < len(unbroken) < 60
    assert walk(vocabulary) == unbroken
    assert walk(vocabulary, drafting=True) == unbroken
    assert walk(vocabulary, unbroken[:-3]) == unbroken

    monkeypatch.undo()
    assert len(walk(vocabulary, limit=len(unbroken) + 3)) == len(unbroken) + 3


def test_others_go_on_while_a_slow_mask_is_computed(engine, monkeypatch):
    held = request([3], "held", grammar=from_regex("[a-z]{40}", "regex"))
    (expected,) = resized(engine).complete([held])
    monkeypatch.setattr(restrictions, "SLOW_SECONDS", -1)
    sequence, release = engine.prepare(held), threading.Event()
    engine.submit(sequence)
    (output,) = engine.step()
    compute = sequence.rules.restrictions
    sequence.rules.restrictions = lambda: release.wait(60) and compute()

    engine.submit(engine.prepare(request([4], "free", max_tokens=5)))
    assert [each.id for _ in range(6) for each in engine.step()] == ["free"] * 5
    release.set()
    while not engine.idle:
        for later in engine.step():
            output.extend(later)
    assert answer(output) == answer(expected)
    assert_nothing_held(engine)


@pytest.fixture
def compilations(monkeypatch):
    compiled = []

    def compile_(tokenizer, text, **options):
        compiled.append(text)
        return LLMatcher(tokenizer, text, **options)

    monkeypatch.setattr(matching, "LLMatcher", compile_)
    return compiled


def choices(count, **fields):
    return [request([3], str(seed), seed=seed, **fields) for seed in range(count)]


def run_together(engine, requests):
    for sequence in engine.prepare_all(requests):
        engine.submit(sequence)
    tokens = {each.id: [] for each in requests}
    while not engine.idle:
        for output in engine.step():
            assert output.failure is None
            tokens[output.id] += output.tokens
    return list(tokens.values())


@pytest.mark.parametrize("speculate", [0, 2])
def test_a_grammar_is_compiled_once_for_all_choices_and_once_for_their_drafts(
    engine, compilations, speculate
):
    requests = choices(12, grammar=from_regex("([ab]{2} |[0-9]+,){20}", "regex"), max_tokens=20)
    together = run_together(resized(engine, speculate=speculate), requests)
    assert len(compilations) == 1 + bool(speculate)
    assert together == [output.tokens for output in resized(engine).complete(requests)]
    assert len(set(map(tuple, together))) > 6


def test_a_full_lexer_is_emptied_and_no_reply_changes(engine, compilations, monkeypatch):
    requests = choices(4, grammar=from_regex("[a-z]*[a-m][a-z]{12}!", "regex"), max_tokens=30)
    expected = run_together(engine, requests)
    assert len(compilations) == 1
    monkeypatch.setattr(matching, "LIMITS", LLParserLimits(max_lexer_states=300))
    assert run_together(engine, requests) == expected
    assert len(compilations) > 3


def test_the_engine_keeps_off_a_lexer_while_another_choice_has_a_slow_mask(engine, monkeypatch):
    slow, other = engine.prepare_all(choices(2, grammar=from_regex("[a-z]{40}", "regex")))
    slow.slow, release, masks = True, threading.Event(), restrictions.Restrictions()
    slow.rules.restrictions = lambda: release.wait(60)
    token = next(filter(masks.next(other)[0].allows, range(engine.vocabulary.size)))
    monkeypatch.setattr(matching.Matcher, "_caught_up", None)
    assert masks.next(slow) == []
    other.rules.push(token)
    assert masks.next(other) == []
    masks.forget(other)
    release.set()
