import random
import re

import numpy as np
import pytest
from scipy import special, stats

from sameseed.core.errors import RequestError, SetupError
from sameseed.core.settings import Settings
from sameseed.core.watermark import Detection, Detector, detect_watermark, read_keys
from sameseed.core.watermark.gamma import gamma_tail
from sameseed.core.watermark.noise import uniforms, words
from tests.support.replies import HUB_NAMES, marked_reply
from tests.support.watermark_words import each_known_word

KEY_A, KEY_B = 37150756557148556, 15826636237805488045


@each_known_word
def test_known_words(key, context, token, word):
    assert words(key, np.array([context]), np.array([token])).tolist() == [word]


def test_uniforms_stay_inside_the_interval():
    low, high = uniforms(np.array([0, 2**32 - 1], np.uint64))
    assert 0 < low < high < 1


def test_a_known_detection(key_file):
    found = detect_watermark([1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 6, 7], watermark_key_file=key_file)
    assert found == Detection(
        pytest.approx(5.2086821246, abs=1e-9), pytest.approx(0.9599574847, abs=1e-9), 10, False
    )


def test_dual_key_scores_are_weighted(key_file, tmp_path):
    settings = Settings(
        watermark_key_file=key_file, watermark_algorithm="dual_key_gumbel", watermark_alpha=0.25
    )
    assert read_keys(settings) == (KEY_A, KEY_B)
    tokens, scores = list(range(30)), []
    for key in (KEY_A, KEY_B):
        (tmp_path / "one").write_text(str(key))
        scores.append(detect_watermark(tokens, watermark_key_file=tmp_path / "one").score)
    found = Detector(settings).detect(tokens)
    assert found.score == pytest.approx(0.75 * scores[0] + 0.25 * scores[1])
    assert found.p_value == pytest.approx(special.gammaincc(30 / 0.625, found.score / 0.625))


@pytest.mark.parametrize("shape", [1, 1.22, 2, 10, 243.9, 5000, 1e6])
def test_the_gamma_tail_matches_scipy(shape):
    near = shape + np.sqrt(shape) * np.linspace(-8, 30, 60)
    for x in [0, 1e-9, shape, shape + 1, 600, *near[near > 0]]:
        assert gamma_tail(shape, x) == pytest.approx(special.gammaincc(shape, x), rel=1e-7, abs=1e-300)


# At the default alpha, a detector that ignored the smaller variance of two keys would pass too.
@pytest.mark.parametrize("dual", [{}, {"watermark_algorithm": "dual_key_gumbel", "watermark_alpha": 0.5}])
def test_p_is_uniform_without_a_mark(key_file, dual):
    rng, detector = np.random.default_rng(0), Detector(Settings(watermark_key_file=key_file, **dual))
    # The first position has the same context in every reply, so its token must vary.
    found = [detector.detect(rng.integers(5000, size=60).tolist()) for _ in range(1000)]
    assert stats.kstest([one.p_value for one in found], "uniform").pvalue > 0.01
    assert all(one.is_watermarked == (one.p_value <= 0.01) for one in found)


@pytest.mark.parametrize("width", [1, 4, 6])
def test_a_mark_is_found_with_its_key_only(key_file, width):
    options = {"watermark_key_file": key_file, "watermark_context_width": width}
    assert detect_watermark(marked_reply(42, range(1000), 40, width), **options).p_value < 1e-6
    assert not detect_watermark(marked_reply(43, range(1000), 40, width), **options).is_watermarked


def test_a_mark_is_found_in_text(key_file, gpt2):
    whole_words = [token for token in range(1000, 3000) if gpt2.pieces[token].startswith(b" ")]
    tokens = marked_reply(42, whole_words, 40)
    found = detect_watermark(gpt2.decode(tokens), watermark_key_file=key_file, model=HUB_NAMES["gpt2"])
    assert found == detect_watermark(tokens, watermark_key_file=key_file)
    assert found.is_watermarked


def test_a_repeated_sentence_is_not_flagged(key_file, tokenizer_named):
    detector, rng = Detector(Settings(watermark_key_file=key_file)), random.Random(0)
    vocabulary = ["the", "cat", "dog", "saw", "a", "red", "old", "bird", "near", "home"]
    sentences = [" ".join(rng.sample(vocabulary, 7)) + ". " for _ in range(50)]
    found = [detector.detect_text(sentence * 40, tokenizer_named("gpt2")) for sentence in sentences]
    assert max(one.num_scored_tokens for one in found) < 16
    assert sum(one.is_watermarked for one in found) <= 2


def test_an_automatic_bos_is_not_scored(key_file, tokenizer_named):
    found = Detector(Settings(watermark_key_file=key_file)).detect_text(
        "the", tokenizer_named("sentencepiece")
    )
    assert found.num_scored_tokens == 1


def test_a_lone_surrogate_is_scored_as_a_question_mark(key_file, tokenizer_named):
    detector, tokenizer = Detector(Settings(watermark_key_file=key_file)), tokenizer_named("bytes")
    assert detector.detect_text("a\ud800b", tokenizer) == detector.detect_text("a?b", tokenizer)


def test_no_tokens_are_no_evidence(key_file):
    assert detect_watermark([], watermark_key_file=key_file) == Detection(0.0, 1.0, 0, False)


@pytest.mark.parametrize("token", [-1, 2**31, 1.0, True, "1", None])
def test_what_is_not_an_id_is_refused(key_file, token):
    with pytest.raises(RequestError, match=r"token_ids\[1\]"):
        detect_watermark([1, token], watermark_key_file=key_file)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({}, "model"),
        ({"watermark_context_width": 0}, "watermark_context_width"),
        ({"watermark_alpha": 0.3}, "watermark_alpha"),
    ],
)
def test_wrong_settings_are_named(key_file, options, named):
    with pytest.raises(SetupError, match=named):
        detect_watermark("text", watermark_key_file=key_file, **options)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("key", [0, 2**64 - 1])
def test_key_files_as_shells_write_them(tmp_path, encoding, key):
    (tmp_path / "key").write_bytes(f" {key}\r\n".encode(encoding))
    assert read_keys(Settings(watermark_key_file=str(tmp_path / "key"))) == (key,)
    assert read_keys(Settings()) == ()


@pytest.mark.parametrize(
    "content", ["", "-777777", "0x777777", "777777 1", "777777.0", "7_777777", str(2**64), "7" * 9999]
)
def test_a_malformed_key_is_refused_and_not_shown(tmp_path, content):
    (tmp_path / "key").write_text(content)
    with pytest.raises(SetupError, match="one decimal number") as refusal:
        read_keys(Settings(watermark_key_file=str(tmp_path / "key")))
    assert not re.search("777777|551616", str(refusal.value).replace(str(tmp_path), ""))


@pytest.mark.parametrize(
    ("path", "reason"), [("/no/such/file", "No such file"), ("/", "directory"), ("777777", "path")]
)
def test_a_missing_key_file(path, reason):
    with pytest.raises(SetupError, match=f"watermark_key_file.*{reason}") as refusal:
        read_keys(Settings(watermark_key_file=path))
    assert "777777" not in str(refusal.value)
