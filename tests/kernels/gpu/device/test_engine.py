from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from harness.checkpoints import tiny_checkpoint
from harness.model_kinds import KINDS
from harness.synthetic import QWEN3_8B, QWEN3_TOKENS, TOY, WATERMARK, random_decoder, vocabulary_of
from sameseed import LLM
from sameseed.core.checkpoint.adapter import ADAPTER_WEIGHTS
from sameseed.kernels.cpu import NumbaKernels
from sameseed.workers.check.promise import Promise, mixed_requests
from sameseed.workers.engine import Engine
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.scheduling.sizes import Sizes
from tests.kernels.gpu.device.conftest import ON_GPU
from tests.kernels.gpu.support import failures

PROMPTS = [[5, 9, 5, 9, 5], [70, 71]]
SETTINGS = {
    "greedy": {
        "temperature": 0,
        "repetition_penalty": 1.4,
        "logit_bias": {5: 30, 9: 30},
        "prompt_logprobs": 1,
    },
    "seeded": {
        "seed": 7,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.01,
        "frequency_penalty": 1.5,
        "presence_penalty": -0.5,
        "logit_bias": {5: 2, 70: -100},
        "bad_words": ["e"],
    },
}


@pytest.fixture(scope="module")
def twins(kernels, tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=2 if ON_GPU else 1)
    (folder / "key").write_text("42")
    common = {
        "watermark_key_file": str(folder / "key"),
        "watermark_algorithm": "dual_key_gumbel",
        "watermark_alpha": 0.5,
        "watermark_context_width": 2,
        "kv_cache_tokens": 512,
        "max_adapters": 2,
    }
    return LLM(folder, kernels="triton", speculate=2, **common), LLM(folder, kernels="numba", **common)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_float32_model_gives_the_tokens_of_the_cpu_kernels(twins, name):
    options = SETTINGS[name] | {"max_tokens": 40 if ON_GPU else 5, "ignore_eos": True, "logprobs": 2}
    ours, theirs = (llm.generate(PROMPTS, **options) for llm in twins)
    for reply, expected in zip(ours, theirs, strict=True):
        assert reply.token_ids == expected.token_ids
        assert reply.watermarked == expected.watermarked == (name == "seeded")
        pairs = zip(
            reply.prompt_logprobs + reply.logprobs, expected.prompt_logprobs + expected.logprobs, strict=True
        )
        for logprob, other in pairs:
            assert (logprob.value, logprob.rank) == (pytest.approx(other.value, abs=1e-4), other.rank)
            assert dict(logprob.top) == pytest.approx(dict(other.top), abs=1e-4)
    assert twins[0].system_fingerprint != twins[1].system_fingerprint


def test_an_adapter_beside_the_base_gives_the_logprobs_of_the_cpu_kernels(twins, tmp_path):
    """The file is written here, since a GPU machine need not have peft."""
    module, generator = "base_model.model.model.layers.0.self_attn.o_proj", torch.Generator().manual_seed(0)
    halves = {"A": torch.randn(3, 96, generator=generator), "B": torch.randn(48, 3, generator=generator) / 10}
    save_file(
        {f"{module}.lora_{name}.weight": half for name, half in halves.items()}, tmp_path / ADAPTER_WEIGHTS
    )
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 3}')
    scores = []
    for llm in twins:
        llm.load_adapter("tuned", tmp_path)
        replies = llm.generate(
            [PROMPTS[1]] * 2, each=[{"model": "tuned"}, {}], max_tokens=1, prompt_logprobs=0
        )
        scores.append([reply.prompt_logprobs[0].value for reply in replies])
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert abs(scores[0][0] - scores[0][1]) > 0.01


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_kind_of_model_gives_the_logprobs_of_the_cpu_kernels(kernels, kind):
    prompt, reply = (100, 20) if ON_GPU else (5, 2)
    vocabulary, sizes = vocabulary_of(127), Sizes(context=prompt + reply, slots=1, pages=9, step_tokens=64)
    greedy = mixed_requests(vocabulary, prompt, reply, marked=False)[:1]
    decoders = (
        load_decoder(kind.toy, kind.weights(torch.float32), each, sizes.context)
        for each in (kernels, NumbaKernels(1))
    )
    [ours], [expected] = (Engine(decoder, vocabulary, sizes, None).complete(greedy) for decoder in decoders)
    assert (ours.tokens, len(ours.logprobs)) == (expected.tokens, reply)
    for logprob, other in zip(ours.logprobs, expected.logprobs, strict=True):
        assert dict(logprob.top) == pytest.approx(dict(other.top), abs=1e-4)


def test_one_request_has_one_answer(kernels):
    if ON_GPU:
        spec, tokens, prompt, reply = replace(QWEN3_8B, layers=QWEN3_8B.layers[:4]), QWEN3_TOKENS, 1200, 40
    else:
        spec, tokens, prompt, reply = TOY, 127, 12, 3
    decoder, vocabulary = random_decoder(kernels, spec, prompt + reply, torch.bfloat16), vocabulary_of(tokens)
    requests = mixed_requests(vocabulary, prompt, reply, marked=True)
    promise = Promise(decoder, vocabulary, WATERMARK, requests if ON_GPU else requests[1::2])
    # The interpreter has time only for the ways that lean on these kernels: padding, chunks and drafts.
    findings = (
        promise.all_findings()
        if ON_GPU
        else [promise.alone(), promise.overlapped(), promise.with_speculation()]
    )
    assert failures(findings) == []
