"""The kernels against the reference, and whole models against themselves and against the release."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.gpu.scale import Scale
from benchmarks.gpu.tables import print_findings, print_table
from harness.pinned import GPU_DIGESTS, gpu_digest
from harness.synthetic import WATERMARK, random_decoder, vocabulary_of
from sameseed.kernels.interface import Kernels
from sameseed.workers.check.finding import Finding
from sameseed.workers.check.kernels import compare_kernels
from sameseed.workers.check.promise import FEWEST_PROMPT_TOKENS, Promise, mixed_requests


def kernels_match(kernels: Kernels, scale: Scale, dtype: torch.dtype) -> None:
    # The reference is slow at a real model's sizes, so those are tried in the usual type alone.
    shapes = scale.trial_shapes if dtype == torch.bfloat16 else scale.trial_shapes[:1]
    print_findings(
        replace(finding, subject=f"width {shape.width}: {finding.subject}")
        for shape in shapes
        for finding in compare_kernels(kernels, dtype, shape, batches=3)
    )


def promise_holds(kernels: Kernels, scale: Scale) -> None:
    prompt, vocabulary = max(scale.context * 5 // 4, FEWEST_PROMPT_TOKENS), vocabulary_of(scale.vocabulary)
    requests = mixed_requests(vocabulary, prompt, scale.reply, marked=True)
    decoder = random_decoder(kernels, scale.spec, prompt + scale.reply, torch.bfloat16)
    print_findings(Promise(decoder, vocabulary, WATERMARK, requests).all_findings())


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
