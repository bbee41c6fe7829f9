import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from llguidance import LLMatcher

from harness.schemas import SCHEMAS
from sameseed.core.errors import RequestError
from sameseed.core.messages import Finish, Reasoning
from sameseed.core.tokens.markers import Markers
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.grammar import grammar, trial
from sameseed.workers.rules import Rules
from tests.support.replies import allowed, assert_state_is_a_function_of_the_tokens, render, request, sample

END = 2


def regex(pattern):
    return grammar.from_regex(pattern, "regex")


def options(vocabulary, text=b"", **fields):
    rules = Rules(request(reply=tuple(vocabulary.spell(text)), **fields), vocabulary)
    return {vocabulary.pieces[token] for token in allowed(rules.restrictions()[0], vocabulary)}


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_any_allowed_path_fits_the_schema(name, schema, vocabulary_named):
    rng, vocabulary = random.Random(1), vocabulary_named(name)
    asked = request(grammar=grammar.from_json_schema(schema, "schema"), max_tokens=400)
    closers = [END, *(vocabulary.spell(bytes([byte]))[0] for byte in b'"]},')]
    for _ in range(4):
        tokens, finish = sample(rng, asked, vocabulary, closers)
        assert finish == Finish("stop")
        jsonschema.validate(json.loads(render(asked, vocabulary, tokens).text), schema)
    assert_state_is_a_function_of_the_tokens(rng, asked, vocabulary, tokens)


@pytest.mark.parametrize(
    ("compiled", "pattern"),
    [
        (lambda: regex(r"\d{2}/[a-c]+\n第"), r"[0-9]{2}/[a-c]+\n第"),
        (lambda: regex(""), ""),
        (lambda: grammar.from_choice(["a", 'a"b', "😀\x7f\n", ""], "choice"), 'a|a"b|😀\x7f\n|'),
        (lambda: grammar.from_choice([f"n{n}" for n in range(5000)], "choice"), r"n\d+"),
        (lambda: grammar.from_grammar('start: "(" start ")" | "x"', "grammar"), r"\(*x\)*"),
        (lambda: grammar.from_grammar('root ::= "é" rest\nrest ::= [0-9]{1,3}', "grammar"), r"é\d{1,3}"),
        (lambda: grammar.from_grammar('start: a "!"\na[max_tokens=2]: /[a-c]+/', "grammar"), r"[a-c]+!"),
        (lambda: grammar.from_json_schema('{"const": 3}', "json"), "3"),
    ],
)
def test_other_formats(compiled, pattern, small):
    rng, asked = random.Random(0), request(grammar=compiled())
    for _ in range(10):
        tokens, _ = sample(rng, asked, small)
        assert re.fullmatch(pattern, render(asked, small, tokens).text)
    assert_state_is_a_function_of_the_tokens(rng, asked, small, tokens)


def test_a_literal_may_hold_special_tokens(small):
    lark = f"start: {grammar.literal('<|im_start|>call', small)} {grammar.json_rule({'const': 1})}"
    rng, asked = random.Random(0), request(grammar=grammar.from_grammar(lark, "tools"))
    tokens, _ = sample(rng, asked, small)
    assert (tokens[0], small.decode(tokens)) == (1, "call1")
    assert_state_is_a_function_of_the_tokens(rng, asked, small, tokens)


@pytest.mark.parametrize("space", [b"\n", b" ", b"\t"])
def test_whitespace_is_bounded(small, space):
    asked = request(grammar=grammar.from_json_schema({"type": "object", "maxProperties": 0}, "schema"))
    rules, favourites = Rules(asked, small), [*small.spell(space), *small.spell(b"\n")]
    for _ in range(40):
        choices = allowed(rules.restrictions()[0], small)
        rules.push(next((token for token in favourites if token in choices), choices[0]))
        if rules.finish:
            break
    assert rules.finish == Finish("stop")


def test_fixed_text_may_be_spelled_with_any_tokens(gpt2):
    assert options(gpt2, grammar=regex("hello")) == {b"h", b"he", b"hel", b"hell", b"hello"}


@pytest.mark.parametrize("size", [31, 32, 33])
def test_every_end_token_is_allowed_once_the_grammar_is_satisfied(size):
    pieces = [b"<a>", b"<b>", b"<c>", b"1", b"", *(bytes([65 + n]) for n in range(size - 5))]
    vocabulary = Vocabulary(pieces, special=frozenset({2}), end_tokens=frozenset({0, 1}))
    assert options(vocabulary, grammar=regex("1+")) == {b"1"}
    assert options(vocabulary, b"1", grammar=regex("1+")) == {b"1", b"<a>", b"<b>"}
    assert options(vocabulary, b"1", grammar=regex("1"), stop_token_ids=(2,)) == {b"<a>", b"<b>", b"<c>"}
    assert len(Rules(request(grammar=regex("1")), vocabulary).restrictions()[0].bans) == -(-size // 32)


def test_min_tokens_gives_way_only_when_nothing_else_is_allowed(small):
    assert options(small, b"7", grammar=regex("7{1,2}"), min_tokens=9) == {b"7"}
    assert options(small, b"77", grammar=regex("7{1,2}"), min_tokens=9) == {b"<|im_end|>"}


def test_ignore_eos_fills_the_reply_with_end_tokens(small):
    asked = request(grammar=regex("7"), ignore_eos=True, max_tokens=4)
    assert sample(random.Random(0), asked, small) == ([*small.spell(b"7"), END, END, END], Finish("length"))


def test_bad_words_apply_within_the_grammar(small):
    assert options(small, b"7", grammar=regex("7[89]"), bad_words=("78",)) == {b"9"}


@pytest.mark.parametrize(("text", "index"), [(b"8", 0), (b"7<|im_end|>", 1), (b"777", 2)])
def test_given_tokens_that_break_the_grammar_are_refused(small, text, index):
    with pytest.raises(RequestError, match=rf"completion_token_ids\[{index}\].*breaks the grammar"):
        options(small, text, grammar=regex("77"))


@pytest.mark.parametrize("kind", ["added", "special", "spelled"])
@pytest.mark.parametrize("pattern", ["[0-9]{2}", "<[a-s]>"])
def test_a_reply_opens_with_the_start_marker_or_with_the_grammar(kind, pattern, vocabulary_named):
    rng, vocabulary, reasoned = random.Random(2), vocabulary_named(kind), set()
    marks = Markers("<think>", "</think>", vocabulary).reasoning([], 6)
    asked = request(grammar=regex(pattern), reasoning=marks)
    for _ in range(25):
        tokens, finish = sample(rng, asked, vocabulary, [END, *marks.start, *marks.end])
        assert re.fullmatch(pattern, render(asked, vocabulary, tokens, split_reasoning=True).text)
        assert finish == Finish("stop")
        assert_state_is_a_function_of_the_tokens(rng, asked, vocabulary, tokens)
        reasoned.add(tuple(tokens[: len(marks.start)]) == marks.start)
    assert reasoned == {True, False}


def test_reasoning_is_free_but_for_ending_the_reply_or_running_past_the_marker():
    vocabulary = Vocabulary([b"<end>", b"(", b")", b")x", b"x", b"1"], end_tokens=frozenset({0}))
    fields = {"grammar": regex("1"), "reasoning": Reasoning(start=(1,), end=(2,), opened=True)}
    assert options(vocabulary, **fields) == {b"(", b")", b"x", b"1"}
    assert options(vocabulary, b"x)", **fields) == {b"1"}
    with pytest.raises(RequestError, match="breaks the grammar"):
        options(vocabulary, b")x", **fields)


@pytest.mark.parametrize(
    ("compile_", "source", "reason"),
    [
        (grammar.from_json_schema, {"type": "text"}, "Invalid type: text"),
        (grammar.from_json_schema, {"$ref": "#/$defs/gone"}, "gone"),
        (grammar.from_json_schema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (grammar.from_json_schema, {"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        (grammar.from_json_schema, {"const": float("nan")}, "not a valid JSON schema"),
        (grammar.from_json_schema, {"x-guidance": 1}, "x-guidance"),
        (grammar.from_json_schema, False, "Unsatisfiable"),
        (grammar.from_json_schema, "[1]", "must be an object"),
        (grammar.from_json_schema, "{", "not a valid JSON schema"),
        (grammar.from_regex, "(a", "unclosed group"),
        (grammar.from_regex, "(?=a)", "look-around"),
        (grammar.from_regex, "a\\", "escape"),
        (grammar.from_regex, "\ud800", "surrogate"),
        (grammar.from_choice, [], "at least one"),
        (grammar.from_grammar, "start: a\na: gone", r"at 2\(.*gone"),
        (grammar.from_grammar, "root ::= gone", "gone"),
        (grammar.from_grammar, "hello", "first rule"),
        pytest.param(grammar.from_grammar, "root ::= " + '"a" ' * 20_000, "use Lark", id="long GBNF"),
        pytest.param(grammar.from_regex, "a" * 5000 + "(", "unclosed group", id="long regex"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_reason(compile_, source, reason):
    with pytest.raises(RequestError, match=f"^field .*{reason}") as refusal:
        compile_(source, "field")
    assert refusal.value.param == "field"
    assert "\n" not in refusal.value.message


def test_a_chain_of_references_that_would_overflow_the_stack_is_refused():
    def schema(length):
        chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
        return {"$defs": chain | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}

    assert grammar.from_json_schema(schema(200), "schema")
    with pytest.raises(RequestError, match="too deep"):
        grammar.from_json_schema(schema(30_000), "schema")
    rules = "".join(f'\nr{n}: "a" r{n + 1}' for n in range(30_000))
    with pytest.raises(RequestError, match="too deep"):
        grammar.from_grammar(f'start: r0{rules}\nr30000: "a"', "grammar")


def test_a_schema_is_never_fetched(tmp_path):
    (valid := tmp_path / "schema.json").write_text('{"type": "null"}')
    with pytest.raises(RequestError, match="cannot be used"):
        grammar.from_json_schema({"$ref": valid.as_uri()}, "schema")


@pytest.mark.parametrize("lark", ["start: <|missing|>", "start: <[99999]>", "start: start"])
def test_a_grammar_that_this_vocabulary_cannot_start_is_refused_before_the_reply(small, lark):
    with pytest.raises(RequestError, match="grammar"):
        Rules(request(grammar=grammar.from_grammar(lark, "grammar")), small)


@pytest.fixture
def tried(monkeypatch):
    """The caps of each try, with an empty cache and less time for the second."""
    tries, run = [], trial._Child.run
    monkeypatch.setattr(trial, "CAPS", trial.Caps(0.5, 256))
    monkeypatch.setattr(grammar, "trials", trials := trial.Trials())

    def record(child, job, text, **options):
        tries.append("first" if child is trials._first_try else "second")
        return run(child, job, text, **options)

    monkeypatch.setattr(trial._Child, "run", record)
    return tries


ENDLESS = {"type": "integer", "multipleOf": 99999989}


@pytest.mark.parametrize(
    "lark",
    [
        f"start: {grammar.json_rule(ENDLESS)}",
        f"start: {grammar.json_rule({'properties': {'a': ENDLESS | {'multipleOf': 1073741824}}})}",
        f"start: <[150000]> <|call|> {grammar.json_rule(ENDLESS)}",
    ],
    ids=["plain", "nested", "after special tokens"],
)
def test_a_grammar_that_compiles_for_ever_is_stopped_and_tried_only_once(tried, lark):
    def refusal(_):
        with pytest.raises(RequestError, match=r"^field cannot be used: it is too deep or too complex"):
            grammar.from_grammar(lark, "field")

    with ThreadPoolExecutor(3) as clients:
        list(clients.map(refusal, range(6)))
    assert tried == ["first", "second"]
    assert regex("a+")


def test_the_cap_on_memory_alone_stops_a_grammar():
    endless = LLMatcher.grammar_from_lark(f"start: {grammar.json_rule(ENDLESS)}")
    child = trial._Child(trial.Caps(cpu_seconds=20, mebibytes=40))
    before = os.times().children_user
    assert child.run("check", regex("a"), keep=True) == trial.Verdict()
    assert child.run("check", endless, keep=True) is None
    assert os.times().children_user - before < 19


def test_a_grammar_that_needs_the_second_try_is_served(tried, monkeypatch):
    monkeypatch.setattr(grammar.trials, "_first_try", trial._Child(trial.Caps(0.001, 64)))
    assert grammar.from_json_schema({"type": "integer", "multipleOf": 4999}, "schema")
    assert tried == ["first", "second"]


def test_a_usual_grammar_does_not_wait_for_a_costly_one(tried):
    with grammar.trials._second_try._lock:
        assert regex("a") == regex("a")
    assert tried == ["first"]


def test_a_thread_that_never_waits_gets_a_costly_grammars_verdict_only_once_it_is_known(tried):
    with ThreadPoolExecutor(1, initializer=trial.never_wait) as hurried:
        assert type(hurried.submit(grammar.from_json_schema, ENDLESS, "a").exception()) is trial.CostlyGrammar
        with pytest.raises(RequestError, match="too complex"):
            grammar.from_json_schema(ENDLESS, "a")
        assert type(hurried.submit(grammar.from_json_schema, ENDLESS, "a").exception()) is RequestError
    assert tried == ["first", "second"]


def test_a_child_that_was_killed_while_idle_costs_no_request(tried):
    regex("a")
    grammar.trials._first_try._process.kill()
    assert regex("b")
    assert regex("c")
