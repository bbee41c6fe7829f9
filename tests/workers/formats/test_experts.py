"""Quantized experts and recurrent layers, against transformers on the dequantized weights."""

import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from harness.families import tiny_family
from sameseed.kernels.quantized import Quantized
from sameseed.workers.model.formats.names import usual_name
from sameseed.workers.model.formats.safetensors_weights import SafetensorsWeights
from sameseed.workers.model.quantizing import QuantizingWeights
from tests.support.quantized_files import Fp8, edit_config, quantized_copy
from tests.support.reference import assert_logits_match
from tests.workers.formats.test_safetensors import WRITERS
from tests.workers.test_families import rewrite_weights

SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


@pytest.mark.parametrize(
    "names", ["awq", "fp8-block", "W4A16-actorder", "W4A16 W8A8 NVFP4 FP8-channel MXFP4"]
)
def test_each_expert_may_be_quantized_by_itself(tmp_path, names):
    source, writers = tiny_family(tmp_path / "source", "qwen3-next", **SIZES), map(WRITERS.get, names.split())
    matrices = r"experts\.\d|in_proj_qkvz|q_proj|out_proj"
    assert_logits_match(*quantized_copy(source, tmp_path, *writers, matrices=matrices), activations="float32")


def with_stacks(source, write, config):
    """A quantized copy and a dense one. `write` gives a stack's tensors by suffix, and their values."""
    quantized, dense = shutil.copytree(source, source.with_name("quantized")), {}

    def quantize(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            parts, dense[name] = write(weights.pop(name))
            weights |= {name + suffix: tensor for suffix, tensor in parts.items()}
        return weights

    torch.manual_seed(0)
    rewrite_weights(quantized, quantize)
    rewrite_weights(source, lambda weights: weights | dense)
    edit_config(quantized, quantization_config=config)
    assert len(dense) == 4
    return quantized, source


def test_gpt_oss_as_the_hub_has_it(tmp_path):
    def write(stack):
        experts, inputs, outputs = stack.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, decoded.contiguous()

    source = tiny_family(tmp_path / "source", "gpt-oss", hidden_size=64, intermediate_size=32)
    assert_logits_match(*with_stacks(source, write, {"quant_method": "mxfp4"}), activations="float32")


def test_a_stack_in_fp8(tmp_path):
    writer = Fp8([32, 32])

    def write(stack):
        parts, decoded = zip(*map(writer.write, stack), strict=True)
        codes, scales = (torch.stack([part[name] for part in parts]) for name in ("weight", writer.name))
        return {"": codes, "_scale_inv": scales}, torch.stack(decoded)

    source = tiny_family(tmp_path / "source", "qwen3-moe", original_format=False, **SIZES)
    assert_logits_match(*with_stacks(source, write, writer.config))


def test_quantize_rounds_the_experts_and_keeps_what_chooses(tmp_path):
    folder = tiny_family(tmp_path / "model", "qwen3-next", original_format=False)
    dense, rounded = shutil.copytree(folder, tmp_path / "dense"), set()
    source = QuantizingWeights(SafetensorsWeights([folder / "model.safetensors"]), 4)

    def as_served(name, tensor):
        weight = source.take(usual_name(name), *tensor.shape)
        if not isinstance(weight, Quantized):
            return tensor
        rounded.add(usual_name(name).split(".")[-2])
        return weight.dequantized().view(tensor.shape)

    rewrite_weights(dense, lambda weights: {name: as_served(name, weights[name]) for name in weights})
    assert {"gate_up_proj", "in_proj_qkvz"} <= rounded
    assert not {"gate", "shared_expert_gate", "in_proj_ba", "conv1d"} & rounded
    assert_logits_match(folder, dense, quantize="int4", activations="float32")
