import random
import re

import pytest
from msgspec.structs import replace

from harness.tokenizers import reasoning_tokenizer
from sameseed.core.errors import SetupError
from sameseed.core.messages import Finish, Reasoning
from sameseed.core.settings import Settings
from sameseed.core.tokens.markers import Markers, find_markers
from sameseed.core.tokens.scanner import MAX_WAIT_FOR_CHARACTER
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.reply.renderer import Renderer
from sameseed.workers.rules import Rules
from tests.support.replies import (
    allowed,
    assert_state_is_a_function_of_the_tokens,
    follow,
    random_split,
    render,
    request,
    stream,
)

KINDS = ["added", "special", "spelled"]


def think(vocabulary, budget=None, opened=False):
    return replace(Markers("<think>", "</think>", vocabulary).reasoning([], budget), opened=opened)


def naive_split(text, opened):
    match = re.fullmatch(r"\s*<think>(.*?)(?:</think>(.*))?", "<think>" * opened + text, re.DOTALL)
    return (match[1], match[2] or "") if match else ("", text)


def half_marker(text, opened):
    """The part of a marker with which a reply that was cut ends."""
    if not opened and text.strip() and "<think".startswith(text.lstrip()):
        return text
    is_reasoning = (opened or text.lstrip().startswith("<think>")) and "</think>" not in text
    return next(half for end in range(7, -1, -1) if text.endswith(half := "</think"[: end * is_reasoning]))


def random_wishes(rng, vocabulary, marks):
    def words():
        return "".join(rng.choices(["a", " the", "第", "\n", "<", "</t", ">", "😀"], k=rng.randint(0, 5)))

    opening = rng.choice(["", "", "\n", "a"])
    if vocabulary.special.isdisjoint(marks.end) and rng.random() < 0.5:
        return random_split(rng, f"{opening}<think>{words()}</think>{words()}.", vocabulary)
    before, inside, after = (
        random_split(rng, text, vocabulary) for text in (opening, words(), words() + ".")
    )
    return [*before, *marks.start, *inside, *marks.end, *after]


@pytest.mark.parametrize("kind", KINDS)
def test_random_replies_split_as_their_text_does_streamed_and_continued(kind, vocabulary_named):
    rng, vocabulary, capped = random.Random(kind), vocabulary_named(kind), set()
    for _ in range(150):
        marks = think(vocabulary, rng.choice([None, rng.randrange(8)]), opened=rng.random() < 0.3)
        wishes = random_wishes(rng, vocabulary, marks)
        skip = rng.random() < 0.5
        asked = request(reasoning=marks, max_tokens=rng.randint(1, len(wishes) + 3), skip_special_tokens=skip)
        tokens, finish = follow(asked, vocabulary, wishes)
        whole = Renderer(asked, vocabulary, split_reasoning=True)
        reply = whole.push(tokens, last=True)
        text = vocabulary.decode(tokens, skip_special_tokens=False)
        half = half_marker(text, marks.opened) if kind == "spelled" else ""
        expected = naive_split(text.removesuffix(half), marks.opened)
        if kind == "special" and skip:
            expected = tuple(re.sub("</?think>", "", part) for part in expected)
        assert (reply.reasoning, reply.text) == expected
        assert render(asked, vocabulary, tokens).text == vocabulary.decode(tokens, skip)
        capped.add(whole.reasoning_capped)

        streamed = Renderer(asked, vocabulary, split_reasoning=True)
        deltas = stream(streamed, tokens)
        assert streamed.reasoning_tokens == whole.reasoning_tokens
        for sent in range(len(deltas)):
            had = [token for delta in deltas[:sent] for token in delta.token_ids]
            rest = Renderer(replace(asked, reply=tuple(had)), vocabulary, split_reasoning=True)
            delta = rest.push(tokens[len(had) :], last=True)
            assert "".join(delta.reasoning for delta in deltas[:sent]) + delta.reasoning == reply.reasoning
            assert "".join(delta.text for delta in deltas[:sent]) + delta.text == reply.text
            assert rest.reasoning_capped == whole.reasoning_capped
        if finish:
            assert_state_is_a_function_of_the_tokens(rng, asked, vocabulary, tokens)
    assert capped == {True, False}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("budget", [0, 1, 4])
def test_the_end_marker_is_forced_after_the_budget_whatever_is_banned(kind, opened, budget, vocabulary_named):
    vocabulary = vocabulary_named(kind)
    marks, letter = think(vocabulary, budget, opened), vocabulary.spell(b"a")
    asked = request(reasoning=marks, bad_words=("</think>",))
    start = [] if opened else list(marks.start)
    tokens, _ = follow(asked, vocabulary, start + letter * 6)
    assert tokens == start + letter * budget + list(marks.end) + letter * (6 - budget)
    renderer = Renderer(asked, vocabulary, split_reasoning=True)
    delta = renderer.push(tokens, last=True)
    assert (delta.reasoning, delta.text) == ("a" * budget, "a" * (6 - budget))
    assert (renderer.reasoning_tokens, renderer.reasoning_capped) == (budget, True)


@pytest.mark.parametrize("kind", KINDS)
def test_reasoning_that_ends_by_itself_is_not_capped(kind, vocabulary_named):
    vocabulary = vocabulary_named(kind)
    marks, letter = think(vocabulary, 20), vocabulary.spell(b"a")
    wishes = [*marks.start, *letter * 3, *marks.end, *letter * 30]
    assert follow(request(reasoning=marks), vocabulary, wishes)[0] == wishes
    renderer = Renderer(request(reasoning=marks), vocabulary)
    renderer.push(wishes, last=True)
    assert (renderer.reasoning_tokens, renderer.reasoning_capped) == (3, False)


def test_the_budget_waits_for_a_whole_character(vocabulary_named):
    vocabulary = vocabulary_named("added")
    asked = request(reasoning=think(vocabulary, 1, opened=True))
    wishes = [vocabulary.spell(bytes([byte]))[0] for byte in "😀a".encode()]
    delta = render(asked, vocabulary, follow(asked, vocabulary, wishes)[0], split_reasoning=True)
    assert (delta.reasoning, delta.text) == ("😀", "a")


def test_the_budget_does_not_wait_for_ever(gpt2):
    marks = think(gpt2, 2, opened=True)
    tokens, _ = follow(request(reasoning=marks), gpt2, [47490] * 30)
    assert tokens.index(marks.end[0]) == 2 + MAX_WAIT_FOR_CHARACTER


def test_a_marker_that_the_model_began_is_finished_not_repeated(gpt2):
    marks = think(gpt2, 2, opened=True)
    assert follow(request(reasoning=marks), gpt2, [0, marks.end[0], 0])[0] == [0, *marks.end, 0]


def test_a_marker_whose_tokens_split_characters_is_forced_whole(small):
    marks = replace(Markers("◁think▷", "◁/think▷", small).reasoning([], 1), opened=True)
    tokens, _ = follow(request(reasoning=marks), small, small.spell(b"a") * 2)
    assert small.decode(tokens) == "a◁/think▷a"
    renderer = Renderer(request(reasoning=marks), small, split_reasoning=True)
    assert [(delta.reasoning, delta.text) for delta in stream(renderer, tokens) if delta.token_ids] == [
        ("a", ""),
        ("", ""),
        ("", "a"),
    ]
    assert renderer.reasoning_tokens == 1


def test_markers_that_mix_special_and_ordinary_tokens():
    vocabulary = Vocabulary([b"<c>", b"thought", b"final", b"x"], special=frozenset({0}))
    asked = request(reasoning=Reasoning(start=(0, 1), end=(0, 2), max_tokens=2))
    tokens, _ = follow(asked, vocabulary, [0, 1, 2, 3, 3])
    assert tokens == [0, 1, 2, 3, 0, 2, 3]
    delta = render(asked, vocabulary, tokens, split_reasoning=True)
    assert (delta.reasoning, delta.text) == ("finalx", "x")


def test_a_reply_continued_under_a_smaller_budget_closes_at_once(gpt2):
    marks = think(gpt2, 2, opened=True)
    assert follow(request(reasoning=marks, reply=(0,) * 5), gpt2, [0])[0] == [*marks.end, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_stop_strings_count_only_outside_the_reasoning(kind, vocabulary_named):
    vocabulary = vocabulary_named(kind)
    asked = request(reasoning=think(vocabulary), stop=("cat", ">x"))
    tokens, finish = follow(asked, vocabulary, vocabulary.spell(b"<think>a cat</think>x the cat sat"))
    delta = render(asked, vocabulary, tokens, split_reasoning=True)
    assert (delta.reasoning, delta.text, finish) == ("a cat", "x the ", Finish("stop", "cat"))


def test_a_bad_word_inside_a_marker_does_not_ban_the_marker(vocabulary_named):
    vocabulary = vocabulary_named("added")
    marks = think(vocabulary)
    rules = Rules(request(reasoning=marks, bad_words=("think",)), vocabulary)
    markers = {*marks.start, *marks.end}
    found = rules.restrictions([*marks.start, *marks.end])
    assert [markers.intersection(allowed(one, vocabulary)) for one in found] == [
        {*marks.start},
        {*marks.end},
        set(),
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("opened", [False, True])
def test_markers_are_found_in_the_template_and_open_only_in_the_last_turn(kind, opened, vocabulary_named):
    tokenizer = reasoning_tokenizer(markers=kind, opened=opened)
    markers = find_markers(tokenizer.chat_template, vocabulary_named(kind), Settings())

    def is_open(**options):
        messages = [{"role": "user", "content": "What is <think>?"}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
        return markers.reasoning(tokenizer.encode(text), None).opened

    assert (markers.start, markers.end) == ("<think>", "</think>")
    assert (is_open(), is_open(enable_thinking=False)) == (opened, False)


def test_settings_give_markers_to_a_model_that_has_none(tokenizer_named, vocabulary_named):
    template, vocabulary = tokenizer_named("smol").chat_template, vocabulary_named("smol")
    assert find_markers(template, vocabulary, Settings()) is None
    assert find_markers(None, vocabulary, Settings()) is None
    markers = find_markers(template, vocabulary, Settings(reasoning_start="Hmm:", reasoning_end="\nAnswer:"))
    assert vocabulary.decode(markers.reasoning([], None).end) == "\nAnswer:"


@pytest.mark.parametrize(("start", "end"), [("<a>", None), ("", "</a>"), ("<a>", " "), ("<a>", "<|im_end|>")])
def test_unusable_markers_stop_the_start(small, start, end):
    with pytest.raises(SetupError, match="reasoning_"):
        find_markers(None, small, Settings(reasoning_start=start, reasoning_end=end))
