"""The sampler's stages, where one drawn token would be too weak a witness."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from harness.synthetic import Controls, SamplerOperands
from sameseed.kernels.gpu.sampler import noise
from sameseed.kernels.gpu.sampler.logprobs import report_logprobs
from sameseed.kernels.gpu.sampler.noise import choose_noise, seed_exponential, token_words, watermark_uniform
from sameseed.kernels.gpu.sampler.scores import score
from sameseed.kernels.gpu.sampler.scratch import DIVISOR, LIMIT, MARKED, Scratch
from sameseed.kernels.gpu.sampler.truncation import truncate
from sameseed.kernels.operands import NONE, Watermark, Whole
from sameseed.kernels.reference.sampler import truncated
from sameseed.workers.check.kernels import compare_kernels
from sameseed.workers.check.sampling import WatermarkTrial, blank_samples
from sameseed.workers.check.trial import TrialShape
from tests.kernels.gpu.device.conftest import ON_GPU
from tests.kernels.gpu.support import failures
from tests.support.watermark_words import each_known_word

VOCABULARY = 151669 if ON_GPU else 8300  # three tiles at the least
PLAIN = Controls(top_k=0, top_p=1, min_p=0, repetition=1, frequency=0, presence=0, bias=False)


def test_rows_of_several_tiles_match_the_reference(kernels):
    shape = replace(TrialShape.ragged(0), rows=64 if ON_GPU else 6, vocabulary=VOCABULARY)
    assert (
        failures(compare_kernels(kernels, torch.float32, shape, seed=1, batches=1, trials=[WatermarkTrial]))
        == []
    )


@pytest.mark.parametrize(
    ("spread", "ties", "settings"),
    [
        (3, False, {"top_k": 40}),
        (3, True, {"top_k": 40, "top_p": 0.7}),
        (3, False, {"top_p": 0.95}),
        (3, False, {"top_p": 0.99, "min_p": 0.05}),
        (3, False, {"top_p": 0}),
        (3, True, {"top_p": 0.8}),
        (0.01, False, {"top_p": 0.6}),
        (0, False, {"top_p": 0.6}),
        (1e-6, False, {"top_p": 0.31}),  # shallower than the first round's lowest edge
        (1, False, {"top_k": 1300, "top_p": 0.5, "temperature": 2}),  # more than a row has peaks
    ],
)
def test_exactly_the_right_tokens_survive_and_share_the_processed_logprobs(kernels, spread, ties, settings):
    controls = replace(PLAIN, **settings)
    sampling = SamplerOperands(1, VOCABULARY, 8, controls, kernels.device)
    logits = spread * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits = logits.round() if ties else logits
    on_device = logits[None].to(kernels.device)
    scratch = Scratch(on_device, VOCABULARY)
    score(on_device, sampling.rows, sampling.tables, scratch)
    truncate(sampling.rows, sampling.tables, scratch)

    reals = sampling.tables.reals[0].cpu()
    survivors = (logits.max() - logits) / reals[0] <= scratch.scales[0, LIMIT.value].cpu()
    expected = truncated(logits, reals, controls.top_k)
    assert survivors.equal(expected.isfinite())

    out, least_likely = blank_samples(kernels, 1), expected.nan_to_num(neginf=1).argmin()
    out.tokens[0], sampling.rows.logprobs[0], sampling.rows.processed[0] = least_likely, 2, 1
    report_logprobs(on_device, sampling.rows, VOCABULARY, scratch, out)
    logprob = expected.double().log_softmax(0)[least_likely].item()
    assert out.logprobs.item() == pytest.approx(logprob, abs=1e-5)
    assert out.ranks.item() == 1 + (expected > expected[least_likely]).sum()
    top = expected.argsort(descending=True, stable=True)[:2]
    assert out.top_tokens[0, :2].tolist() == top.masked_fill(~survivors[top], NONE).tolist()


@triton.jit
def write_words(noise_row, first_token, out):
    tl.store(out + tl.arange(0, 16), token_words(noise_row, first_token, 16).to(tl.int64))


def noise_after(kernels, reply, watermark):
    sampling = SamplerOperands(1, 32, len(reply) + 1, PLAIN, kernels.device)
    sampling.tables.history[0] = torch.tensor([31, *reply])
    sampling.tables.wholes[0, Whole.PROMPT_LENGTH] = 1
    sampling.rows.positions[0] = len(reply)
    scratch = Scratch(torch.empty(1, 32, device=kernels.device), 32)
    scratch.scales[0, DIVISOR.value] = 1
    choose_noise(sampling.rows, sampling.tables, watermark, scratch)
    return scratch.noise[0]


@each_known_word
def test_the_watermarks_vectors(kernels, key, context, token, word):
    watermark = Watermark((key, key), 0, len(context), pad=True, history=0, search_prompt=False)
    row = noise_after(kernels, [entry for entry in context if entry >= 0], watermark)
    words = torch.empty(16, dtype=torch.int64, device=kernels.device)
    write_words[(1,)](row, token - token % 16, words)
    assert words[token % 16] == word


@pytest.mark.parametrize(("short_by", "marked"), [(0, 0), (1, 1)])
def test_the_search_for_a_repeat_reaches_exactly_as_far_as_the_history(kernels, short_by, marked):
    distance = noise.SEARCH_ELEMENTS.value // 4 * 2 + 7  # into a third tile
    reply = [5] * 9 + [1, 2, 3, 4] + [5] * (distance - 4) + [1, 2, 3, 4]
    watermark = Watermark((1, 1), 0, 4, pad=False, history=distance - short_by, search_prompt=False)
    assert noise_after(kernels, reply, watermark)[MARKED.value] == marked


@triton.jit
def write_variates(words, uniforms, exponentials, TILE: tl.constexpr):
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    word = tl.load(words + index).to(tl.uint32)
    tl.store(uniforms + index, watermark_uniform(word))
    tl.store(exponentials + index, seed_exponential(word))


def test_float32_is_enough_for_the_noise(kernels):
    """The definitions use float64. These words hold both tails, and each side of every power of two."""
    count, tile = (2**24, 1024) if ON_GPU else (2**18, 2**18)
    edges = torch.tensor([2**power + step for power in range(32) for step in (-257, -256, -1, 0, 1, 256)])
    words = torch.arange(count) * (2**32 // count) + torch.arange(count) * 7919 % (2**32 // count)
    words[1 : 1 + 2 * len(edges)] = torch.cat([edges, -edges]) % 2**32
    uniforms, exponentials = torch.empty(2, count, device=kernels.device)
    write_variates[(count // tile,)](
        words.to(kernels.device), uniforms, exponentials, tile, enable_fp_fusion=False
    )

    assert uniforms.cpu().equal((((words >> 8) + 1).double() / (2**24 + 1)).float())
    v = ((words.double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    torch.testing.assert_close(exponentials.cpu().double(), -torch.log1p(-v), rtol=1e-6, atol=0)
