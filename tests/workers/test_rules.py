import random
import subprocess
import sys

import pytest

from sameseed.core.errors import RequestError
from sameseed.core.messages import Finish
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.workers.rules import Restriction, Rules
from tests.support.replies import (
    allowed,
    assert_state_is_a_function_of_the_tokens,
    follow,
    random_split,
    request,
    sample,
)

TINY = Vocabulary([b"<a>", b"x", b"<b>", b"y", b"z"], end_tokens=frozenset({0, 2}))


@pytest.mark.parametrize(
    ("fields", "wishes", "count", "finish"),
    [
        ({}, [1, 0, 1], 2, Finish("stop")),
        ({}, [2, 1], 1, Finish("stop")),
        ({"max_tokens": 2}, [1, 0], 2, Finish("stop")),
        ({"max_tokens": 2, "stop": ("xy",)}, [1, 3], 2, Finish("stop", "xy")),
        ({"max_tokens": 3, "ignore_eos": True}, [0, 2, 0, 1], 3, Finish("length")),
        ({"stop_token_ids": (3,)}, [1, 3, 1], 2, Finish("stop", 3)),
        ({"stop_token_ids": (2,), "ignore_eos": True}, [0, 2, 1], 2, Finish("stop", 2)),
        ({"stop": ("x",), "min_tokens": 2}, [1, 1, 1, 1], 3, Finish("stop", "x")),
        ({"stop": ("",), "max_tokens": 2}, [1, 1, 1], 2, Finish("length")),
        ({"max_tokens": 0}, [1], 0, Finish("length")),
        ({"reply": (1, 1, 1), "max_tokens": 2}, [1], 0, Finish("length")),
        ({"reply": (1, 0)}, [1], 0, Finish("stop")),
        ({"reply": (1, 3, 4), "stop": ("xy",)}, [1], 0, Finish("stop", "xy")),
    ],
)
def test_how_a_reply_ends(fields, wishes, count, finish):
    assert follow(request(**fields), TINY, wishes) == (wishes[:count], finish)


def test_min_tokens_bans_end_and_stop_tokens_and_counts_given_tokens_and_drafts():
    rules = Rules(request(min_tokens=3, stop_token_ids=(4,), reply=(1,)), TINY)
    assert [allowed(found, TINY) for found in rules.restrictions([1, 3])] == [[1, 3], [1, 3], [0, 1, 2, 3, 4]]


def test_a_plain_request_has_no_restriction():
    assert Rules(request(), TINY).restrictions([1]) == [Restriction(None, None)] * 2


@pytest.mark.parametrize(
    ("fields", "drafts", "positions"),
    [
        ({}, [1, 0, 1], 2),
        ({"max_tokens": 2}, [1, 1, 1], 2),
        ({"stop": ("xy",)}, [1, 1, 3, 1], 3),
        ({"bad_words": ("xy",)}, [1, 3, 1], 2),
        ({"min_tokens": 5, "ignore_eos": True}, [0, 1], 1),
    ],
)
def test_drafts_are_followed_until_one_is_banned_or_ends_the_reply(fields, drafts, positions):
    rules = Rules(request(**fields), TINY)
    assert len(rules.restrictions(drafts)) == positions
    assert rules.finish is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"reply": (5,)}, "completion_token_ids"),
        ({"reply": (-1,)}, "completion_token_ids"),
        ({"stop_token_ids": (5,)}, "stop_token_ids"),
        ({"bad_words": ("a\ufffd",)}, "bad_words"),
    ],
)
def test_refusals_name_the_field(fields, param):
    with pytest.raises(RequestError, match=param) as refusal:
        Rules(request(**fields), TINY)
    assert refusal.value.param == param


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
def test_bad_words_ban_exactly_the_tokens_that_complete_one(name, vocabulary_named):
    rng, vocabulary = random.Random(name), vocabulary_named(name)
    letters = ["a", "b", "ab", "c", " ", "th", "e", "é", "第", "<", "|", "s>"]
    for _ in range(30):
        words = tuple("".join(rng.choices(letters, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 6)))
        skip = rng.random() < 0.5
        asked = request(bad_words=(*words, ""), max_tokens=12, ignore_eos=True, skip_special_tokens=skip)
        favourites = [1, *(token for word in words * 3 for token in random_split(rng, word, vocabulary))]
        tokens, _ = sample(rng, asked, vocabulary, favourites)
        assert not any(word in vocabulary.decode(tokens, skip) for word in words)
        assert_state_is_a_function_of_the_tokens(rng, asked, vocabulary, tokens)

        rules, pieces, text = Rules(asked, vocabulary), vocabulary.visible(skip), b""
        for token in tokens:
            harmless = [
                t for t, piece in enumerate(pieces) if all(w.encode() not in text + piece for w in words)
            ]
            assert allowed(rules.restrictions()[0], vocabulary) == harmless
            rules.push(token)
            text += pieces[token]


def test_thousands_of_bad_words_on_a_real_vocabulary(gpt2):
    rng = random.Random(0)
    common = [
        piece.decode() for piece in gpt2.pieces[1000:20000] if piece.strip().isalpha() and len(piece) > 4
    ]
    words = ["London", *(word + rng.choice(["", "s", " of"]) for word in rng.sample(common, 4095))]
    encoded = {word.encode() for word in words}
    for text in (b"", b"to Lon", b"the re"):
        options = set(
            allowed(
                Rules(request(bad_words=tuple(words), reply=tuple(gpt2.spell(text))), gpt2).restrictions()[0],
                gpt2,
            )
        )
        assert 3576 not in options
        for token in [*rng.sample(range(50256), 1000), *gpt2.spell(b"don")]:
            whole = text + gpt2.pieces[token]
            parts = {whole[start:end] for end in range(len(text) + 1, len(whole) + 1) for start in range(end)}
            assert (token in options) == encoded.isdisjoint(parts)


@pytest.mark.parametrize(("ignore_eos", "banned"), [(False, False), (True, True)])
def test_a_bad_word_in_the_name_of_an_end_token_counts_only_if_that_is_shown(ignore_eos, banned):
    rules = Rules(request(bad_words=("<a",), skip_special_tokens=False, ignore_eos=ignore_eos), TINY)
    assert (0 not in allowed(rules.restrictions()[0], TINY)) == banned


def test_a_long_word_that_overlaps_itself():
    rules = Rules(request(bad_words=("x" * 1024,), reply=(1,) * 1022, max_tokens=2000), TINY)
    assert [1 in allowed(found, TINY) for found in rules.restrictions([1])] == [True, False]


def test_the_rules_need_no_heavy_library():
    code = "import sys, sameseed.workers.rules; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"llguidance", "transformers", "torch"}.isdisjoint(modules)
