"""The rules at work in the engine, on tiny random models."""

import json
import random

import jsonschema
import pytest

from harness.checkpoints import tiny_checkpoint
from harness.schemas import SCHEMAS
from harness.tokenizers import reasoning_tokenizer, sentencepiece_tokenizer
from sameseed import LLM, detect_watermark
from sameseed.core.errors import RequestError
from tests.support.replies import complete_characters, random_split

PROMPT = "the cat sat on the cat sat on the cat"
MESSAGES = [{"role": "user", "content": PROMPT}]
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}


@pytest.fixture(scope="module")
def plain(tiny_model):
    return LLM(tiny_model)


@pytest.fixture(scope="module")
def drafting(tiny_model):
    return LLM(tiny_model, speculate=4)


def favour(vocabulary, texts, bias):
    return {token: bias for text in texts for token in vocabulary.spell(text)}


def assert_continues_from_any_cut(generate, whole, vocabulary):
    for cut in range(len(whole.token_ids)):
        given = whole.token_ids[:cut]
        (rest,) = generate(completion_token_ids=given)
        had = complete_characters(b"".join(vocabulary.visible(True)[token] for token in given))
        assert (given + rest.token_ids, rest.text) == (whole.token_ids, whole.text[len(had) :])
        assert (rest.finish_reason, rest.stop_reason) == (whole.finish_reason, whole.stop_reason)


def test_cuts_inside_characters_and_stop_strings(plain, drafting, small):
    bias = favour(small, [b"a", b"b", b"\xc3", b"\xa9"], 30)
    options = {
        "logit_bias": bias,
        "stop": ["aé", "bba"],
        "min_tokens": 4,
        "max_tokens": 16,
        "temperature": 3,
        **PENALTIES,
    }
    endings = set()
    for seed in range(6):
        (whole,) = plain.generate(PROMPT, seed=seed, **options)
        endings.add(whole.finish_reason)
        assert_continues_from_any_cut(
            lambda seed=seed, **given: drafting.generate(PROMPT, seed=seed, **options, **given), whole, small
        )
    assert endings == {"stop", "length"}


def test_sentencepiece_from_end_to_end(tmp_path, vocabulary_named):
    llm = LLM(tiny_checkpoint(tmp_path, tokenizer=sentencepiece_tokenizer()))
    vocabulary = vocabulary_named("sentencepiece")
    options = {
        "seed": 1,
        "max_tokens": 20,
        "structured_outputs": {"regex": " the 第( cat|😀)+"},
        "min_tokens": 20,
    }
    (whole,) = llm.generate(PROMPT, **options)
    assert whole.text.startswith(" the 第")
    assert_continues_from_any_cut(lambda **given: llm.generate(PROMPT, **options, **given), whole, vocabulary)


@pytest.mark.parametrize("word", ["London", "the cat", "é第a"])
def test_a_bad_word_never_appears_though_its_pieces_are_favoured(plain, drafting, small, word):
    rng, appeared = random.Random(word), 0
    for seed in range(6):
        pieces = random_split(rng, word, small)
        # A grammar makes the word likely; the bias alone would give its pieces in any order.
        options = {"logit_bias": dict.fromkeys(pieces, 100), "seed": seed, "max_tokens": 40}
        options["structured_outputs"] = {"regex": f"({word[:-1]}[{word[-1]}!])+"}
        appeared += word in plain.generate(word * 2, **options)[0].text
        (reply,) = plain.generate(word * 2, bad_words=[word], **options)
        assert reply.text.startswith(word[:-1])
        assert word not in reply.text
        assert drafting.generate(word * 2, bad_words=[word], **options) == [reply]
    assert appeared == 6


def test_a_bad_word_without_a_grammar(plain, drafting, small):
    options = {
        "logit_bias": favour(small, [b"a", b"b", b"ab", b"c"], 100),
        "seed": 0,
        "n": 8,
        "max_tokens": 40,
    }
    assert any("abc" in reply.text for reply in plain.generate(PROMPT, **options))
    replies = plain.generate(PROMPT, bad_words=["abc"], **options)
    assert not any("abc" in reply.text for reply in replies)
    assert drafting.generate(PROMPT, bad_words=["abc"], **options) == replies


def test_a_banned_script_is_not_spelled_in_bytes(plain, small):
    options = {"logit_bias": favour(small, ["第".encode(), b"\xe7", b"\xac"], 9), "seed": 0, "n": 8}
    assert any("第" in reply.text for reply in plain.generate(PROMPT, **options))
    replies = plain.generate(PROMPT, ban_scripts=["Han"], **options)
    assert not any("\u3400" <= character <= "\u9fff" for reply in replies for character in reply.text)


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_replies_fit_their_schema_with_drafts_and_after_a_cut(plain, drafting, small, schema):
    options = {"structured_outputs": {"json": schema}, "max_tokens": 150, **PENALTIES}
    options["logit_bias"] = favour(small, [b'"', b"}", b"]"], 5) | favour(small, [b"\n"], 20)
    replies = plain.generate(PROMPT, seed=0, n=6, **options)
    assert drafting.generate(PROMPT, seed=0, n=6, **options) == replies
    ended = [reply for reply in replies if reply.finish_reason == "stop"]
    for reply in ended:
        jsonschema.validate(json.loads(reply.text), schema)
    whole = min(ended, key=lambda reply: len(reply.token_ids))
    assert_continues_from_any_cut(
        lambda **given: drafting.generate(PROMPT, seed=whole.seed, **options, **given), whole, small
    )


def test_rules_that_leave_no_token_fail_that_request_alone(plain):
    with pytest.raises(RequestError, match="no token"):
        plain.generate(PROMPT, structured_outputs={"regex": "ab"}, bad_words=["ab"])
    assert plain.generate(PROMPT, structured_outputs={"regex": "ab"})[0].text == "ab"


@pytest.mark.parametrize(("markers", "opened"), [("added", False), ("special", True), ("spelled", True)])
def test_capped_reasoning_and_then_a_grammar(tmp_path, vocabulary_named, markers, opened):
    folder = tiny_checkpoint(tmp_path, tokenizer=reasoning_tokenizer(markers=markers, opened=opened))
    vocabulary, llm, drafting = vocabulary_named(markers), LLM(folder), LLM(folder, speculate=4)
    bias = favour(vocabulary, [b"a", b"b"], 15) | favour(vocabulary, [b"</think>"], -100)
    bias |= {} if opened else favour(vocabulary, [b"<think>"], 12)
    options = {"logit_bias": bias, "seed": 3, "max_tokens": 50, "structured_outputs": {"regex": "[0-9]{3}"}}
    (whole,) = llm.chat(MESSAGES, **options)
    assert (whole.reasoning_capped, whole.finish_reason, whole.text.isdigit()) == (True, "stop", True)
    assert whole.token_ids[40 + (not opened)] == vocabulary.spell(b"</think>")[0]
    for cut in range(len(whole.token_ids)):
        (rest,) = drafting.chat(MESSAGES, completion_token_ids=whole.token_ids[:cut], **options)
        assert (rest.token_ids, rest.reasoning_capped) == (whole.token_ids[cut:], True)
        assert whole.reasoning.endswith(rest.reasoning)
        assert whole.text.endswith(rest.text)


@pytest.mark.parametrize("algorithm", ["gumbel", "dual_key_gumbel"])
def test_the_detector_reads_the_engines_mark(tiny_model, key_file, algorithm):
    settings = {"watermark_key_file": key_file, "watermark_algorithm": algorithm}
    llm, options = LLM(tiny_model, **settings), {"seed": 0, "max_tokens": 60, "ignore_eos": True}
    (marked,) = llm.generate(PROMPT, **options)
    (unmarked,) = llm.generate(PROMPT, watermarking=False, **options)
    assert (marked.watermarked, unmarked.watermarked) == (True, False)
    assert detect_watermark(marked.token_ids, **settings).p_value < 1e-6
    assert not detect_watermark(unmarked.token_ids, **settings).is_watermarked


@pytest.mark.parametrize(("dedup", "loops"), [("none", True), ("single_turn", False)])
def test_a_forced_loop_escapes_only_if_repeated_contexts_are_left_to_the_seed(
    tiny_model, key_file, dedup, loops
):
    llm = LLM(tiny_model, watermark_key_file=key_file, watermark_dedup=dedup)
    # Two tokens that the heat makes equally likely have 16 contexts, so the key alone soon goes in a circle.
    (reply,) = llm.generate(PROMPT, allowed_token_ids=[50, 51], temperature=1e6, seed=0, max_tokens=120)
    tail = reply.token_ids[40:]
    assert any(tail[period:] == tail[:-period] for period in range(1, 17)) == loops
