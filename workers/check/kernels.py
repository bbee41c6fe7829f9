"""Each kernel against the reference, and against itself in other batches."""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.reference import ReferenceKernels
from sameseed.workers.check.adapters import AdapterTrial
from sameseed.workers.check.attention import AttentionTrial, SinkTrial, WindowTrial
from sameseed.workers.check.delta_rule import DeltaRuleTrial
from sameseed.workers.check.experts import ExpertsTrial, QuantizedExpertsTrial
from sameseed.workers.check.finding import Finding
from sameseed.workers.check.layers import (
    ActivateTrial,
    EmbedTrial,
    MatmulTrial,
    NormTrial,
    ScaleTrial,
    SoftCapTrial,
)
from sameseed.workers.check.quantized import QuantizedTrial
from sameseed.workers.check.sampling import CommitTrial, SamplerTrial, WatermarkTrial
from sameseed.workers.check.trial import Trial, TrialShape

TRIALS: tuple[type[Trial], ...] = (
    EmbedTrial,
    NormTrial,
    ScaleTrial,
    MatmulTrial,
    QuantizedTrial,
    AdapterTrial,
    ActivateTrial,
    SoftCapTrial,
    AttentionTrial,
    WindowTrial,
    SinkTrial,
    DeltaRuleTrial,
    ExpertsTrial,
    QuantizedExpertsTrial,
    SamplerTrial,
    WatermarkTrial,
    CommitTrial,
)

# The largest error allowed, relative to the largest value in its row: a few roundings to the type.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def compare_kernels(
    kernels: Kernels,
    weights: torch.dtype,
    shape: TrialShape,
    *,
    seed: int = 0,
    batches: int = 4,
    trials: Sequence[type[Trial]] = TRIALS,
) -> Iterator[Finding]:
    """Two findings for each kernel. `batches` is how many other batches its rows are run in."""
    for kind in trials:
        trial = kind(shape, weights, kernels.activation_dtype(weights), seed)
        everything = list(range(trial.rows))
        results = results_of(trial, kernels, everything)
        expected = results_of(trial, ReferenceKernels(rounding=kernels.rounding), everything)
        yield matches_reference(trial, results, expected, TOLERANCES[trial.precision_on(kernels)])
        yield ignores_batch(trial, kernels, results, selections(trial.rows, batches, random.Random(seed)))


def results_of(trial: Trial, kernels: Kernels, rows: list[int], padding: int = 0) -> list[Tensor]:
    return [result[: len(rows)].cpu().reshape(len(rows), -1) for result in trial.run(kernels, rows, padding)]


def matches_reference(
    trial: Trial, results: list[Tensor], expected: list[Tensor], tolerance: float
) -> Finding:
    error = max(map(relative_error, results, expected))
    return Finding(
        trial.name, "matches the reference", error <= tolerance, f"error {error:.1e}, {tolerance:.0e} allowed"
    )


def relative_error(result: Tensor, expected: Tensor) -> float:
    if not result.is_floating_point():
        return 0.0 if result.equal(expected) else torch.inf
    scale = expected.float().abs().amax(dim=1, keepdim=True).clamp(min=1)
    return float(((result.float() - expected.float()).abs() / scale).nan_to_num(torch.inf, torch.inf).max())


def ignores_batch(trial: Trial, kernels: Kernels, results: list[Tensor], batches: list[list[int]]) -> Finding:
    claim = "gives the same bits in any batch"
    for number, rows in enumerate(batches):
        again = results_of(trial, kernels, rows, padding=number % 3)
        if not all(same_bits(part, whole[rows]) for part, whole in zip(again, results, strict=True)):
            return Finding(trial.name, claim, False, f"batches of {len(rows)} and {trial.rows} rows differ")
    sizes = ", ".join(map(str, sorted({trial.rows, *map(len, batches)})))
    return Finding(trial.name, claim, True, f"{sizes} rows")


def same_bits(first: Tensor, second: Tensor) -> bool:
    return first.contiguous().view(torch.uint8).equal(second.contiguous().view(torch.uint8))


def selections(rows: int, count: int, pick: random.Random) -> list[list[int]]:
    """Batches whose sizes grow geometrically from one row. Each is a few runs of rows, reordered."""
    batches = []
    for number in range(count):
        size = round(rows ** (number / max(count - 0.8, 1)))
        cuts = sorted({0, rows, *(pick.randrange(rows) for _ in range(6))})
        runs = [range(start, end) for start, end in pairwise(cuts)]
        pick.shuffle(runs)
        batches.append([row for run in runs for row in run][-size:])
    return batches
