"""Pins the CPU kernels' bits to their name, so that a change cannot keep the old `system_fingerprint`."""

import hashlib
from itertools import product

import msgspec
import pytest

from harness.pinned import HashedCodes, HashedWeights
from sameseed.core.fingerprint import RULES_VERSION
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.cpu import NumbaKernels
from sameseed.kernels.operands import Watermark
from sameseed.workers.engine import Engine
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.spec import DeltaSpec, ExpertsSpec, LayerSpec, ModelSpec, Rope
from sameseed.workers.scheduling.sizes import Sizes
from tests.support.engines import request

# When the bits change on purpose, raise the version and add a line. Never edit one.
DIGESTS = {
    ("numba-1", 1): {
        "llama": "39cfd2bdd7496660",
        "gpt2": "4a482842d9528589",
        "quantized": "e06f55045f12411c",
        "hybrid": "f239e6d9e3d48759",
    },
    ("numba-1 bfloat16", 1): {
        "llama": "77748ff68f156cde",
        "gpt2": "6a60d946c26a6099",
        "quantized": "1e5be7de99987afe",
        "hybrid": "959ae7c6de933894",
    },
    ("numba-1 int8", 1): {"quantized": "eaf8740a33946598"},
}

ROPE = Rope(tuple(0.5**pair for pair in range(12)))
STYLES = {
    "llama": {
        "layers": (LayerSpec(ROPE), LayerSpec(ROPE, window=40)),
        "head_norms": True,
        "attention_cap": 5.0,
        "logit_cap": 9.0,
    },
    "gpt2": {
        "style": "gpt2",
        "layers": (LayerSpec(),) * 2,
        "learned_positions": 400,
        "activation": "gelu_tanh",
    },
}
EXPERTS = ExpertsSpec(count=20, chosen=3, width=24, renormalized=False, shared_width=16, shared_gate=True)
STYLES["hybrid"] = {
    "layers": (
        LayerSpec(delta=DeltaSpec(key_heads=1, value_heads=2, key_size=18, value_size=20), experts=EXPERTS),
        LayerSpec(Rope(ROPE.frequencies[:5], query_growth=0.1, growth_period=100), experts=EXPERTS),
    ),
    "activation": "clamped_swiglu",
    "residual_scale": 0.3,
    "sinks": True,
    "attention_gate": True,
    "value_norm": True,
}


@pytest.mark.parametrize(
    ("model", "rounding"), [*product([*STYLES, "quantized"], ["float32", "bfloat16"]), ("quantized", "int8")]
)
def test_the_bits_are_those_that_the_fingerprint_names(model, rounding):
    style, weights = ("llama", HashedCodes()) if model == "quantized" else (model, HashedWeights())
    kernels = NumbaKernels(2, rounding)
    shape = {"logits": 300, "width": 48, "mlp_width": 72, "heads": 2, "kv_heads": 2, "head_size": 24}
    spec = ModelSpec(norm_eps=1e-5, attention_scale=0.2, **shape, **STYLES[style])
    engine = Engine(
        load_decoder(spec, weights, kernels, 400),
        Vocabulary([b"a"] * 300),
        Sizes(context=400, slots=2, pages=50, step_tokens=64),
        Watermark((1, 2), 2**31, 4, False, 100, False),
    )
    settings = {"temperature": 3, "top_k": 200, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 3}
    requests = [
        request(range(290), str(mark), max_tokens=40, watermarking=mark, **settings) for mark in (False, True)
    ]
    outputs = engine.complete(requests)
    assert [len(output.tokens) for output in outputs] == [40, 40]
    answers = msgspec.msgpack.encode([(output.tokens, output.logprobs) for output in outputs])
    assert hashlib.sha256(answers).hexdigest()[:16] == DIGESTS[kernels.arithmetic, RULES_VERSION][model]
