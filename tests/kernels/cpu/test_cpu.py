"""The CPU kernels against the reference, and the machinery that runs them."""

import pickle
from dataclasses import replace

import numba
import pytest
import torch

from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.cpu.jit import launch
from sameseed.kernels.operands import Norm
from sameseed.kernels.reference import ReferenceKernels
from sameseed.workers.check.attention import AttentionTrial, WindowTrial
from sameseed.workers.check.kernels import compare_kernels
from sameseed.workers.check.layers import EmbedTrial, MatmulTrial
from sameseed.workers.check.quantized import QuantizedTrial
from sameseed.workers.check.trial import TrialShape


@pytest.mark.parametrize("seed", range(24))
def test_kernels_match_the_reference_in_any_batch(seed):
    weights = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    shape = TrialShape.ragged(seed, rows=120 if seed < 4 else 40, context=700 if seed % 2 else 100)
    findings = list(compare_kernels(NumbaKernels(threads=1 + seed % 4), weights, shape, seed=seed))
    assert findings
    assert [str(finding) for finding in findings if not finding.holds] == []


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("rounding", ["bfloat16", "int8"])
def test_rounding_kernels_match_the_reference_in_any_batch(rounding, seed):
    weights = [torch.float32, torch.bfloat16, torch.float16][seed % 3 if rounding == "bfloat16" else 1]
    shape = TrialShape.ragged(seed, rows=120 if seed < 2 else 40, context=700 if seed % 2 else 100)
    shape = replace(shape, width=1000) if seed == 0 else shape  # so that the rows form several blocks
    trials = [EmbedTrial, MatmulTrial, QuantizedTrial, AttentionTrial, WindowTrial]
    findings = list(
        compare_kernels(NumbaKernels(1 + seed % 4, rounding), weights, shape, seed=seed, trials=trials)
    )
    assert findings
    assert [str(finding) for finding in findings if not finding.holds] == []


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_hold_far_from_zero(activation):
    x = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e10, torch.nan])])[None]
    ours, expected = torch.empty_like(x), torch.empty_like(x)
    NumbaKernels(1).activate(x, activation, ours)
    ReferenceKernels().activate(x, activation, expected)
    torch.testing.assert_close(ours, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


def test_a_replayed_step_keeps_its_order_on_more_threads_than_cores():
    kernels, x = NumbaKernels(threads=8), torch.randn(13, 200, generator=torch.Generator().manual_seed(0))
    weight, norm = kernels.pack(torch.eye(200).roll(1, 0)), Norm(torch.ones(200), 0.0)
    stream, moved = x.clone(), torch.empty_like(x)

    def step():
        for _ in range(20):
            kernels.matmul(stream, weight, moved)
            kernels.norm(moved, norm, stream)

    replay = kernels.capture(step)
    for _ in range(101):
        replay()
    torch.testing.assert_close(
        stream, (x / x.square().mean(1, keepdim=True).sqrt()).roll(20, 1), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("x", [torch.zeros(2, 4, dtype=torch.float64), torch.zeros(4, 2).T])
def test_a_tensor_that_a_kernel_would_misread_is_refused(x):
    with pytest.raises(TypeError, match="logits must be"):
        NumbaKernels(1).soft_cap(x, 1.0)


def test_the_cache_of_another_release_is_not_read(tmp_path, monkeypatch):
    def kernel():
        pass

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    launch.compile_cached(kernel)
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(pickle.dumps(numba.__version__) + b"ca_module_that_moved\nStruct\n.")
    with pytest.raises(ModuleNotFoundError):
        launch.compile_cached(kernel)
    monkeypatch.setattr(launch, "_sources_digest", lambda: "edited")
    assert launch.compile_cached(kernel).address
