"""The kernels against the reference, and whole models against themselves and against the release."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.gpu.scale import Scale
from benchmarks.gpu.tables import print_findings, print_table
from harness.model_kinds import Kind
from harness.pinned import GPU_DIGESTS, gpu_digest
from harness.synthetic import WATERMARK, FourBitWeights, random_decoder, vocabulary_of
from sameseed.kernels.interface import Kernels
from sameseed.workers.check.finding import Finding
from sameseed.workers.check.kernels import compare_kernels
from sameseed.workers.check.promise import FEWEST_PROMPT_TOKENS, Promise, mixed_requests
from sameseed.workers.model.weights import RandomWeights

FEWEST_REPLY_TOKENS = 3  # with fewer, no reply would reach a new page, and so none would be preempted


def kernels_match(kernels: Kernels, scale: Scale, dtype: torch.dtype, full_size: bool = False) -> None:
    shape = scale.full_size_trial if full_size else scale.ragged_trial
    print_findings(compare_kernels(kernels, dtype, shape, batches=3))


def promise_holds(kernels: Kernels, scale: Scale) -> None:
    prompt = max(_prompt_at(scale), FEWEST_PROMPT_TOKENS)
    print_findings(_promise(kernels, scale, prompt, RandomWeights).all_findings())


def promise_holds_in_four_bits(kernels: Kernels, scale: Scale) -> None:
    _print_ways(kernels, scale, FourBitWeights)


def promise_holds_for(kernels: Kernels, scale: Scale, kind: Kind) -> None:
    _print_ways(kernels, replace(scale, spec=kind.toy if _is_toy(scale) else kind.full), kind.weights)


def _print_ways(kernels: Kernels, scale: Scale, weights: type[RandomWeights]) -> None:
    """A toy's prompts are too short for most of the ways, and longer ones take the interpreter a minute."""
    promise = _promise(kernels, scale, _prompt_at(scale), weights)
    if _is_toy(scale):
        print_findings([promise.alone(), promise.chunked(), promise.with_speculation()])
    else:
        print_findings(promise.all_findings())


def _prompt_at(scale: Scale) -> int:
    return scale.context * 5 // 4


def _is_toy(scale: Scale) -> bool:
    return _prompt_at(scale) < FEWEST_PROMPT_TOKENS


def _promise(kernels: Kernels, scale: Scale, prompt: int, weights: type[RandomWeights]) -> Promise:
    reply, vocabulary = max(scale.reply, FEWEST_REPLY_TOKENS), vocabulary_of(scale.vocabulary)
    requests = mixed_requests(vocabulary, prompt, reply, marked=True)
    decoder = random_decoder(kernels, scale.spec, prompt + reply, torch.bfloat16, weights)
    return Promise(decoder, vocabulary, WATERMARK, requests)


def bits_are_the_released(kernels: Kernels, scale: Scale) -> None:
    digests = {
        name: gpu_digest(kernels, spec, dtype, scale.prompt * 21 // 20, scale.reply)
        for name, (spec, dtype) in scale.small_models.items()
    }
    print_table(["Model", "Digest of its replies"], digests.items())

    def findings() -> Iterator[Finding]:
        for name, released in GPU_DIGESTS[kernels.arithmetic].items():
            yield Finding(name, "gives the released bits", digests[name] == released, released)

    if kernels.arithmetic in GPU_DIGESTS:
        print_findings(findings())
    else:
        print(f"\nNo digests are on record for {kernels.arithmetic}.")
