"""The setting `activations`, and the promise under each of its kinds."""

import math

import pytest
import torch

from harness.pinned import HashedCodes, HashedWeights
from harness.synthetic import TOY, WATERMARK, batch_for, vocabulary_of
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.cpu.jit import processor
from sameseed.kernels.operands import Attention
from sameseed.kernels.quantized import Coding, Grid, Quantized
from sameseed.kernels.reference import ReferenceKernels
from sameseed.workers.check.promise import Promise, mixed_requests
from sameseed.workers.kernel_choice import choose_kernels, faster_arithmetic
from sameseed.workers.model.loader import load_decoder
from tests.support.engines import load


@pytest.mark.parametrize(
    ("activations", "integer_coded", "rounding"),
    [
        ("auto", False, "float32"),
        ("auto", True, "int8"),
        ("float32", True, "float32"),
        ("bfloat16", True, "bfloat16"),
    ],
)
def test_the_kind_follows_the_setting_and_the_weights(activations, integer_coded, rounding):
    assert choose_kernels(Settings(device="cpu", activations=activations), integer_coded).rounding == rounding


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"activations": "int8"}, "set quantize too"), ({"activations": "int8", "kernels": "triton"}, "dtype")],
)
def test_a_kind_that_would_do_nothing_is_refused(tiny_model, settings, message):
    with pytest.raises(SetupError, match=message):
        load(tiny_model, **settings)


def test_naming_the_default_kind_keeps_the_fingerprint(tiny_model, loaded):
    assert load(tiny_model, activations="float32").fingerprint == loaded.fingerprint


@pytest.mark.parametrize(
    ("instructions", "settings", "named"),
    [
        ((True, True), {}, ["bfloat16", "int8"]),
        ((False, True), {}, ["int8"]),
        ((False, False), {}, []),
        ((True, True), {"activations": "float32"}, []),
    ],
)
def test_the_start_names_what_this_processor_would_gain_from(
    loaded, monkeypatch, instructions, settings, named
):
    monkeypatch.setattr(processor, "BFLOAT16_DOT", instructions[0])
    monkeypatch.setattr(processor, "BYTE_DOT", instructions[1])
    line = faster_arithmetic(Settings(**settings), loaded.decoder) or ""
    assert [kind for kind in ("bfloat16", "int8") if kind in line] == named


@pytest.mark.parametrize(
    ("weights", "rounding"),
    [(HashedWeights, "bfloat16"), (HashedCodes, "float32"), (HashedCodes, "bfloat16"), (HashedCodes, "int8")],
)
def test_the_promise_holds(weights, rounding):
    decoder, vocabulary = load_decoder(TOY, weights(), NumbaKernels(3, rounding), 320), vocabulary_of(127)
    findings = Promise(
        decoder, vocabulary, WATERMARK, mixed_requests(vocabulary, 300, 12, True)
    ).all_findings()
    assert [str(finding) for finding in findings if not finding.holds] == []


def product(kernels, x, weight):
    out = torch.empty(len(x), weight.shape[0])
    kernels.matmul(x, kernels.pack(weight), out)
    return out


@pytest.mark.parametrize("rounding", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["q", "k", "v", "up"])
def test_floating_arithmetic_gives_the_bits_of_the_dequantized_weight(rounding, name):
    weight, kernels = HashedCodes().take(f"{name}_proj.weight", 40, 77), NumbaKernels(1, rounding)
    x = torch.randn(7, 77, generator=torch.Generator().manual_seed(0))
    assert product(kernels, x, weight).equal(product(kernels, x, weight.dequantized()))


@pytest.mark.parametrize("code", [-128, -16, 15, 31, 127])
def test_the_largest_integer_products_do_not_saturate(code):
    weight = Quantized(
        torch.full((1, 64), code, dtype=torch.int8), Coding(scale=(Grid(torch.ones(1, 1), 64),))
    )
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)
    assert product(NumbaKernels(1, "int8"), x, weight).flatten().tolist() == [
        64 * 127 * code,
        -64 * 127 * code,
    ]


@pytest.mark.parametrize("rounding", ["bfloat16", "int8"])
def test_extreme_inputs_round_as_defined_and_spoil_only_their_row(rounding):
    weight = HashedCodes().take("q_proj.weight", 5, 40)
    x = torch.tensor([0, 1e-40, 1e-33, 1e-12, 1e30, 1, 1])[:, None] * torch.linspace(-1, 1, 40)
    x[5, 3], x[6, 35] = math.nan, math.inf
    ours, expected = (
        product(kind, x, weight) for kind in (NumbaKernels(1, rounding), ReferenceKernels("cpu", rounding))
    )
    torch.testing.assert_close(ours[:5], expected[:5], rtol=1e-3, atol=0)
    assert not ours[5:].isfinite().any()


def test_a_value_beyond_float16_is_clamped_in_the_cache():
    kernels, attention, batch = NumbaKernels(1, "int8"), Attention(1, 1, 2, 1.0), batch_for(1, 1, 1, 1, "cpu")
    qkv, out = torch.tensor([[1, 1, 1e6, -1e6, 1e6, -1e6]]), torch.empty(1, 2)
    cache = kernels.kv_cache(1, 1, 2, kernels.cache_dtype(torch.float32))
    kernels.rotate_and_store(qkv, attention, batch, cache)
    kernels.attend(qkv, attention, batch, cache, out)
    assert out.tolist() == [[65504, -65504]]
