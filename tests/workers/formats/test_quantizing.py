"""The setting `quantize`."""

import hashlib
import math
import random
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType, quants
from safetensors.torch import load_file, save_file

from harness.checkpoints import tiny_checkpoint
from harness.gguf_files import write_gguf
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.deployments.preflight import check_model
from sameseed.kernels.quantized import Quantized
from sameseed.workers.model import quantizing
from sameseed.workers.model.formats.safetensors_weights import SafetensorsWeights
from sameseed.workers.model.quantizing import QuantizingWeights, quantize
from sameseed.workers.model.weights import RandomWeights
from tests.support.engines import load
from tests.support.quantized_files import Gptq, quantized_copy
from tests.support.reference import assert_logits_match


def awkward_matrix():
    """Rows from 1e-12 to 1e3, whose scales underflow or are subnormal, with zeros, ties and a short group."""
    integers = random.Random(0)
    rows = [[math.ldexp(integers.randint(-255, 255), power) for _ in range(200)] for power in range(-48, 3)]
    rows += [[0.0, -0.0] * 100, [1.0, -1.0] * 100, [127.0, 0.5, 1.5, -2.5] * 50]
    return torch.tensor(rows, dtype=torch.bfloat16)


@pytest.mark.parametrize(("bits", "digest"), [(8, "6d101f4e1254b4f5"), (4, "ab25124d71a7d7ba")])
@pytest.mark.parametrize("chunk", [1, 1000, 2**18])
def test_the_bits_are_pinned(monkeypatch, bits, digest, chunk):
    monkeypatch.setattr(quantizing, "_CHUNK", chunk)
    matrix = quantize(awkward_matrix(), bits)
    content = matrix.codes.numpy().tobytes() + matrix.coding.scale[0].values.numpy().tobytes()
    assert hashlib.sha256(content).hexdigest()[:16] == digest


@pytest.mark.parametrize(("bits", "kind"), [(8, "Q8_0"), (4, "Q4_0")])
def test_it_is_as_small_and_as_close_as_the_gguf_type(bits, kind):
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) / 50
    blocks = quants.quantize(weight.numpy(), GGMLQuantizationType[kind])
    theirs = torch.from_numpy(quants.dequantize(blocks, GGMLQuantizationType[kind]))
    ours = quantize(weight, bits)
    assert (ours.dequantized() - weight).norm() <= (theirs - weight).norm()
    assert ours.codes.numel() * bits // 8 + ours.coding.scale[0].values.nbytes == blocks.nbytes


def test_the_embedding_and_the_head_keep_8_bits():
    weights = QuantizingWeights(RandomWeights(torch.float32), 4)
    for name in "embed_tokens.weight", "wte.weight", "lm_head.weight":
        assert weights.take(name, 4, 32).codes.dtype == torch.int8
    assert weights.take("layers.0.mlp.up_proj.weight", 4, 32).coding.table


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("gpt2", 8)])
def test_logits_match_transformers_on_the_rounded_weights(tmp_path, family, bits):
    folder = tiny_checkpoint(tmp_path / "model", family)
    dense = shutil.copytree(folder, tmp_path / "dense")
    weights = QuantizingWeights(SafetensorsWeights([folder / "model.safetensors"]), bits)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        weight = weights.take(name.removeprefix("model.").removeprefix("transformer."), *tensor.shape)
        if isinstance(weight, Quantized):
            tensors[name] = (weight.dequantized().T if ".h." in name else weight.dequantized()).contiguous()
            assert 0 < (tensors[name] - tensor).norm() < tensor.norm() * 2 / 2**bits
    save_file(tensors, dense / "model.safetensors")
    assert_logits_match(folder, dense, quantize=f"int{bits}", activations="float32")


def test_it_changes_the_fingerprint_and_the_default_arithmetic(tiny_model):
    def fingerprint(**settings):
        return load(tiny_model, kv_cache_tokens=512, **settings).fingerprint

    rounded = fingerprint(quantize="int8")
    assert rounded == fingerprint(quantize="int8", activations="int8")
    assert rounded != fingerprint(quantize="int4")


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e9])
def test_a_weight_that_no_scale_reaches_is_refused(tmp_path, value):
    save_file({"layer.weight": torch.tensor([[1.0, value]])}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"quantize: layer\.weight has values that are not finite, or too"):
        QuantizingWeights(SafetensorsWeights([tmp_path / "model.safetensors"]), 8).take("layer.weight", 1, 2)


def test_a_quantized_model_is_refused(tiny_model, tmp_path):
    folder, _ = quantized_copy(tiny_model, tmp_path, Gptq())
    source = tiny_checkpoint(tmp_path / "source", hidden_size=64, intermediate_size=96)
    for model in (folder, write_gguf(source, tmp_path / "model.gguf", ("Q8_0",))):
        with pytest.raises(SetupError, match="already quantized"):
            load(model, quantize="int4")
        with pytest.raises(SetupError, match="already quantized"):
            check_model(Settings(model=str(model), quantize="int4"), weights=False)
