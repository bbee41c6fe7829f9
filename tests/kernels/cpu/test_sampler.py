"""The CPU sampler against exact probabilities and against transformers' processors."""

import math
import random

import pytest
import torch
import transformers
from scipy.stats import chisquare

from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.operands import NONE, TOP_LOGPROBS, Watermark
from sameseed.kernels.reference import ReferenceKernels, noise
from tests.kernels.cpu.support import one_slot, sample
from tests.support.watermark_words import each_known_word

CPU = NumbaKernels(threads=2)
BOTH = pytest.mark.parametrize("kernels", [CPU, ReferenceKernels()], ids=["cpu", "reference"])


def processed(
    logits, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition=1.0, prompt=(0,), bias=None
):
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = logits if bias is None else logits + bias
    return transformers.LogitsProcessorList(steps)(torch.tensor([prompt]), scores[None].clone())[0]


def assert_follows(tokens, scores):
    expected = scores.double().softmax(0) * len(tokens)
    counts = tokens.bincount(minlength=len(scores)).double()
    assert counts[expected == 0].sum() == 0
    rare = expected < 5  # pooled with the rarest of the rest, as the test requires
    rare[expected.masked_fill(rare, math.inf).argmin()] = True
    pooled = [[*column[~rare].tolist(), column[rare].sum().item()] for column in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


def assert_reports(out, scores):
    """The samples' logprobs, ranks and alternatives are those of the softmax of `scores`."""
    expected = scores.double().log_softmax(0).float()
    top = scores.argsort(descending=True, stable=True)[: min(TOP_LOGPROBS, scores.isfinite().sum())]
    torch.testing.assert_close(out.logprobs, expected[out.tokens], atol=1e-5, rtol=0)
    assert out.ranks.tolist() == [1 + (scores > scores[token]).sum() for token in out.tokens]
    assert out.top_tokens[-1].tolist() == top.tolist() + [NONE] * (TOP_LOGPROBS - len(top))
    torch.testing.assert_close(out.top_logprobs[-1, : len(top)], expected[top], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2.5, "top_k": 30},
        {"top_p": 0.6},
        {"min_p": 0.03},
        {"top_k": 50, "top_p": 0.9, "min_p": 0.02, "repetition": 1.6, "prompt": tuple(range(0, 200, 2))},
    ],
    ids=str,
)
def test_draws_follow_the_exact_probabilities(settings):
    logits = 1.5 * torch.randn(203, generator=torch.Generator().manual_seed(0))
    assert_follows(
        sample(CPU, logits, one_slot(203, **settings), range(60_000)).tokens, processed(logits, **settings)
    )


def test_marked_draws_follow_them_too_over_many_keys():
    logits, pick = torch.randn(12, generator=torch.Generator().manual_seed(1)), random.Random(0)
    tables = one_slot(12, top_p=0.9, reply=(1, 2, 3, 4))
    marks = [
        Watermark((pick.getrandbits(64), pick.getrandbits(64)), 2**30, 4, False, 0, False)
        for _ in range(3000)
    ]
    draws = [sample(CPU, logits, tables, [4], mark) for mark in marks]
    assert all(draw.marked for draw in draws)
    assert_follows(torch.cat([draw.tokens for draw in draws]), processed(logits, top_p=0.9))


@pytest.mark.parametrize("seed", range(40))
def test_the_same_tokens_are_kept_as_by_transformers(seed):
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    size = pick.randint(20, 150)
    # So flat that every token that is kept turns up.
    logits, bias = torch.rand(2, size, generator=generator) - 0.5
    settings = {
        "temperature": pick.choice([0.8, 1.0, 1.7]),
        "top_k": pick.choice([0, 1, 10, size - 1]),
        "top_p": pick.choice([1.0, 0.0, pick.random()]),
        "min_p": pick.choice([0.0, pick.random()]),
        "repetition": pick.choice([1.0, 1.4]),
        "prompt": tuple(pick.choices(range(size), k=20)),
        "bias": bias.masked_fill(bias > 0.4, -math.inf),
    }
    tables, expected = one_slot(size, **settings), processed(logits, **settings)
    drawn = sample(CPU, logits, tables, range(20_000)).tokens
    assert drawn.unique().tolist() == expected.isfinite().nonzero()[:, 0].tolist()
    for kernels, rows in ((CPU, 50), (ReferenceKernels(), 1)):
        out = sample(kernels, logits, tables, range(rows), logprobs=TOP_LOGPROBS, processed=True)
        assert out.tokens.equal(drawn[:rows])
        assert_reports(out, expected)


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 50}, {"top_k": 90_000}, {"top_p": 0.95}, {"top_p": 0.1}], ids=str
)
def test_a_large_vocabulary_gives_the_winner_among_the_tokens_that_transformers_keeps(settings):
    logits = 2 * torch.randn(151_936, generator=torch.Generator().manual_seed(2))
    kept = processed(logits, **settings)
    expected = [int((kept + noise.seed_noise(len(kept), position, (1, 2))).argmax()) for position in range(6)]
    tables = one_slot(len(logits), **settings)
    assert sample(CPU, logits, tables, range(6)).tokens.tolist() == expected
    assert_reports(sample(CPU, logits, tables, range(6), logprobs=TOP_LOGPROBS, processed=True), kept)


@BOTH
@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.5}], ids=str)
def test_ties_at_a_cut_are_all_kept(kernels, settings):
    logits = torch.tensor([-1.0, 0.0, 0.5, 0.0, 0.0])
    assert sample(kernels, logits, one_slot(5, **settings), range(60)).tokens.unique().tolist() == [
        1,
        2,
        3,
        4,
    ]
    out = sample(kernels, logits, one_slot(5, **settings), [0], logprobs=5, processed=True)
    assert out.top_tokens[0, :5].tolist() == [2, 1, 3, 4, NONE]


@BOTH
@pytest.mark.parametrize(("temperature", "forced", "token"), [(0, NONE, 29), (1, 3, 3), (0, 3, 3)])
def test_a_greedy_or_forced_token_was_certain(kernels, temperature, forced, token):
    tables = one_slot(30, temperature=temperature)
    out = sample(
        kernels, torch.arange(30.0), tables, [0], logprobs=TOP_LOGPROBS, processed=True, forced=forced
    )
    assert out.logprobs.item() == 0
    assert_reports(out, torch.where(torch.arange(30) == token, 0, -math.inf))


@BOTH
@pytest.mark.parametrize(
    ("logits", "settings", "token"),
    [
        ([1, 3, 3], {}, 1),
        ([2, 1.1, 0], {"repetition": 2, "prompt": (0,)}, 1),
        ([2, 0.9, 0], {"repetition": 2, "prompt": (0, 0), "reply": (0, 0)}, 0),
        ([-1, -1.9, -3], {"repetition": 2, "prompt": (0,)}, 1),
        ([0, 1.1, 0], {"repetition": 2, "prompt": (0,), "bias": torch.tensor([2.0, 0, 0])}, 1),
        ([2, 1.1, 0], {"frequency": 0.5, "reply": (0, 0)}, 1),
        ([2, 1.1, 0], {"presence": 0.5, "reply": (0, 0)}, 0),
        ([2, 1.1, 0], {"frequency": 2, "presence": 2, "prompt": (0,)}, 0),
    ],
)
def test_greedy_choices_worked_by_hand(kernels, logits, settings, token):
    tables = one_slot(3, temperature=0, **settings)
    assert sample(kernels, torch.tensor(logits, dtype=torch.float32), tables, [2]).tokens.item() == token


@pytest.mark.parametrize(
    ("counter", "key", "block"),
    [  # the known answers that the generator's authors publish with Random123
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_is_the_standard_one(counter, key, block):
    assert noise.philox(counter, key).tolist() == block


@BOTH
@each_known_word
def test_watermark_noise_has_the_published_words(kernels, key, context, token, word):
    size, reply = max(token + 2, 10), [entry for entry in context if entry != -1]
    words = noise.watermark_words(size, context, key)
    assert words[token] == word
    # The word shows in the logit at which its token just beats a rival.
    own, rival = (-math.log(-math.log((int(words[t]) // 256 + 1) / (2**24 + 1))) for t in (token, token + 1))
    mark = Watermark((key, key), 0, len(context), True, 0, False)
    for margin, winner in ((2e-5, token), (-2e-5, token + 1)):
        logits = torch.full((size,), -100.0)
        logits[token], logits[token + 1] = rival - own + margin, 0
        assert (
            sample(kernels, logits, one_slot(size, reply=reply), [len(reply)], mark).tokens.item() == winner
        )
