import random

import pytest
from msgspec.structs import replace

from sameseed.core.messages import Finish
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.reply.renderer import Renderer
from tests.support.replies import complete_characters, follow, random_split, render, request, stream

CAT = 3797
ALPHABET = ["a", "b", "c", "ab", " ", "\n", "é", "第", "😀", " the", "\ufffd"]


def naive_reply(wishes, vocabulary, asked, include_stop):
    """Decode everything again after each token, and try every stop string at every character."""
    pieces, seen = vocabulary.visible(asked.skip_special_tokens), ""
    for count in range(1, len(wishes) + 1):
        data = b"".join(pieces[token] for token in wishes[:count])
        text = complete_characters(data)
        for end in range(len(seen) + 1, len(text) + 1):
            matches = [stop for stop in asked.stop if stop and text[:end].endswith(stop)]
            if matches and count > asked.min_tokens:
                stop = max(matches, key=len)
                return count, Finish("stop", stop), text[: end if include_stop else end - len(stop)]
        seen = text
    return len(wishes), Finish("length"), data.decode(errors="replace")


def random_case(rng, vocabulary):
    def phrase(most):
        return "".join(rng.choices(ALPHABET, k=rng.randint(0, most)))

    text = phrase(14) + "a"
    wishes = random_split(rng, text, vocabulary)
    strays = [*vocabulary.spell(b"\xe6\x80"), *sorted(vocabulary.special - vocabulary.end_tokens)]
    for _ in range(rng.choice([0, 0, 2])):
        wishes.insert(rng.randint(0, len(wishes)), rng.choice(strays))
    near_misses = [text[rng.randrange(len(text)) :][: rng.randint(1, 5)] + phrase(1) for _ in range(2)]
    return wishes, request(
        stop=tuple(rng.sample([*near_misses, phrase(2), phrase(3)], rng.randint(0, 4))),
        max_tokens=len(wishes),
        min_tokens=rng.choice([0, rng.randint(0, len(wishes))]),
        skip_special_tokens=rng.random() < 0.7,
    )


@pytest.mark.parametrize("name", ["gpt2", "smol", "bytes", "sentencepiece"])
def test_random_replies_match_a_naive_reading_streamed_and_continued(name, vocabulary_named):
    rng, vocabulary, reasons = random.Random(name), vocabulary_named(name), set()
    for _ in range(200):
        wishes, asked = random_case(rng, vocabulary)
        options = {"include_stop_str_in_output": rng.random() < 0.3}
        count, finish, text = naive_reply(wishes, vocabulary, asked, options["include_stop_str_in_output"])
        tokens, pieces = wishes[:count], vocabulary.visible(asked.skip_special_tokens)
        assert follow(asked, vocabulary, wishes) == (tokens, finish)
        assert render(asked, vocabulary, tokens, **options).text == text
        reasons.add(finish.reason)

        sent_text, sent_ids = "", []
        for number, delta in enumerate(stream(Renderer(asked, vocabulary, **options), tokens), 1):
            sent_text, sent_ids = sent_text + delta.text, sent_ids + delta.token_ids
            if number < count:
                assert sent_text == complete_characters(b"".join(pieces[token] for token in sent_ids))
        assert (sent_text, sent_ids) == (text, tokens)

        for cut in range(count):
            continued = replace(asked, reply=tuple(tokens[:cut]))
            had = complete_characters(b"".join(pieces[token] for token in tokens[:cut]))
            assert follow(continued, vocabulary, wishes[cut:]) == (tokens[cut:], finish)
            assert render(continued, vocabulary, tokens[cut:], **options).text == text[len(had) :]
    assert reasons == {"stop", "length"}


def texts(asked, vocabulary, tokens, **options):
    return [delta.text for delta in stream(Renderer(asked, vocabulary, **options), tokens)]


def test_tokens_that_all_end_inside_a_character(gpt2):
    assert texts(request(max_tokens=3), gpt2, [47490] * 3) == ["\ufffd\ufffd", "橶", "橶\ufffd"]


def test_a_real_replacement_character_is_sent_as_it_comes(gpt2):
    assert texts(request(max_tokens=3), gpt2, [4210] * 3) == ["\ufffd"] * 3


def test_sentencepiece_keeps_spaces_at_the_start_and_between_chunks(tokenizer_named, vocabulary_named):
    tokens = tokenizer_named("sentencepiece").encode("the cat 第", add_special_tokens=False)
    assert texts(request(), vocabulary_named("sentencepiece"), tokens) == [" the", " cat", " ", "", "", "第"]


def test_a_stop_string_at_the_very_start_leaves_no_text(gpt2):
    asked = request(stop=(" cat cat",))
    assert follow(asked, gpt2, [CAT] * 5) == ([CAT] * 2, Finish("stop", " cat cat"))
    assert texts(asked, gpt2, [CAT] * 2) == ["", ""]


@pytest.mark.parametrize(
    "split", ["abcd", "a bcd", "ab cd", "abc d", "a b cd", "a bc d", "ab c d", "a b c d"]
)
def test_the_match_that_ends_first_wins_however_the_text_is_split(split):
    vocabulary, asked = Vocabulary(split.encode().split()), request(stop=("abcd", "bc"))
    tokens, finish = follow(asked, vocabulary, range(vocabulary.size))
    assert (finish.matched, "".join(texts(asked, vocabulary, tokens))) == ("bc", "a")


def test_text_waits_only_while_it_may_be_a_stop_string():
    vocabulary = Vocabulary([b"x", b"ya", b"b", b"z"])
    deltas = stream(Renderer(request(stop=("abc",)), vocabulary), [0, 1, 2, 3, 0])
    assert [(delta.text, delta.token_ids) for delta in deltas] == [
        ("x", [0]),
        ("", []),
        ("", []),
        ("yabz", [1, 2, 3]),
        ("x", [0]),
    ]
    assert texts(request(stop=("abc",)), vocabulary, [1, 2, 0], include_stop_str_in_output=True) == [
        "ya",
        "b",
        "x",
    ]


def test_what_is_held_back_does_not_grow_with_the_reply():
    renderer = Renderer(request(stop=("aaab",), max_tokens=10**6), Vocabulary([b"a"]))
    assert [renderer.push([0]).text for _ in range(1000)] == [""] * 3 + ["a"] * 997


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("include", [True, False])
def test_an_end_token_is_listed_and_has_no_text(gpt2, skip, include):
    delta = render(request(skip_special_tokens=skip), gpt2, [CAT, 50256], include_stop_str_in_output=include)
    assert (delta.text, delta.token_ids) == (" cat", [CAT, 50256])


@pytest.mark.parametrize(("skip", "text"), [(True, " cat"), (False, "<|endoftext|> cat")])
def test_an_ignored_end_token_is_like_any_special_token(gpt2, skip, text):
    assert render(request(ignore_eos=True, skip_special_tokens=skip), gpt2, [50256, CAT]).text == text


@pytest.mark.parametrize(("include", "text"), [(False, "!"), (True, "! cat")])
def test_a_stop_token_has_text_only_if_asked(gpt2, include, text):
    asked = request(stop_token_ids=(CAT,))
    assert render(asked, gpt2, [0, CAT], include_stop_str_in_output=include).text == text


def test_a_continuation_with_no_budget_left_is_empty(gpt2):
    assert render(request(reply=(CAT, CAT), max_tokens=2), gpt2, []).text == ""
    assert render(request(reply=(47490, 47490), max_tokens=2), gpt2, []).text == ""
