"""Quantized safetensors: each layout against its library, and what is refused."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from harness.checkpoints import tiny_checkpoint
from sameseed.core.checkpoint.quantization import read_schemes
from sameseed.core.errors import SetupError
from sameseed.kernels.cpu import NumbaKernels
from sameseed.workers.model.formats.safetensors_weights import SafetensorsWeights
from tests.support.engines import load, request
from tests.support.quantized_files import (
    Awq,
    CompressedTensors,
    Fp8,
    Gptq,
    ModelOpt,
    edit_config,
    quantized_copy,
)
from tests.support.reference import assert_logits_match

WRITERS = {
    "W4A16": CompressedTensors("W4A16", group_size=32),
    "W4A16-zeros": CompressedTensors("W4A16_ASYM", group_size=32),
    "W4A16-zeros-float32": CompressedTensors("W4A16_ASYM", group_size=32, scales=torch.float32),
    "W4A16-actorder": CompressedTensors("W4A16_ASYM", group_size=32, shuffled=True),
    "W4A16-channel": CompressedTensors("W4A16_ASYM", strategy="channel", group_size=None),
    "W3A16": CompressedTensors("W4A16_ASYM", num_bits=3),
    "W6A16": CompressedTensors("W4A16_ASYM", num_bits=6),
    "W8A16": CompressedTensors("W8A16"),
    "W8A16-zeros": CompressedTensors("W8A16", symmetric=False),
    "W8A8": CompressedTensors("W8A8"),
    "W8A8-zeros": CompressedTensors("W8A8", symmetric=False),
    "FP8": CompressedTensors("FP8"),
    "FP8-channel": CompressedTensors("FP8_DYNAMIC"),
    "FP8-block": CompressedTensors("FP8_BLOCK"),
    "NVFP4": CompressedTensors("NVFP4"),
    "MXFP4": CompressedTensors("MXFP4A16"),
    "fp8-block": Fp8([128, 128]),
    "fp8-tensor": Fp8(None),
    "fp8-AutoFP8": Fp8(None, "weight_scale"),
    "awq": Awq(),
    "gptq": Gptq(),
    "gptq-symmetric": Gptq(sym=True),
    "gptq-desc_act": Gptq(group_size=96, desc_act=True),
    "gptq-one-group": Gptq(group_size=-1, desc_act=True),
    "gptq-v2": Gptq(checkpoint_format="gptq_v2"),
    "gptq-2": Gptq(2),
    "gptq-3": Gptq(3, desc_act=True),
    "gptq-8": Gptq(8),
    "modelopt": ModelOpt(),
}
WIDENED = ("W3A16", "W6A16", "gptq-2", "gptq-3")
SHAPE = (192, 256)  # the second block of 128 outputs is not full


def written(writer, shape=SHAPE):
    torch.manual_seed(0)
    return writer.write(torch.randn(shape))


def saved(folder, config, parts, prefix="model.layer."):
    path = folder / "model.safetensors"
    save_file({prefix + part: value.contiguous() for part, value in parts.items()}, path)
    return SafetensorsWeights([path], read_schemes({"quantization_config": config}, folder))


@pytest.mark.parametrize("name", WRITERS)
def test_a_matrix_has_the_values_of_its_library_in_about_as_many_bytes(tmp_path, name):
    parts, expected = written(WRITERS[name])
    weights = saved(tmp_path, WRITERS[name].config, parts)
    assert weights.integer_coded == ("fp8" not in name.lower())
    matrix = weights.take("layer.weight", *SHAPE)
    weights.check_all_taken()
    # Only float32 scales leave anything to round, and the libraries multiply in another order.
    rounds = name in ("NVFP4", "modelopt", "W4A16-zeros-float32")
    torch.testing.assert_close(matrix.dequantized(), expected, atol=1e-6 if rounds else 0, rtol=0)
    assert (matrix.coding.order is not None) == (name in ("W4A16-actorder", "gptq-desc_act", "gptq-3"))
    if name not in WIDENED:
        assert NumbaKernels(1).pack(matrix).nbytes <= 1.2 * sum(part.nbytes for part in parts.values())


@pytest.mark.parametrize("name", ["W4A16-channel", "gptq-3", "gptq-2", "fp8-block"])
def test_the_last_word_or_block_may_be_partly_filled(tmp_path, name):
    parts, expected = written(WRITERS[name], (21, 139))
    matrix = saved(tmp_path, WRITERS[name].config, parts).take("layer.weight", 21, 139)
    assert torch.equal(matrix.dequantized(), expected)


def test_the_mxfp4_experts_of_gpt_oss(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(250, (3, 10, 2), dtype=torch.uint8)
    parts = {"blocks": blocks, "scales": scales}
    weights = saved(tmp_path, {"quant_method": "mxfp4"}, parts, "model.experts.down_proj_")
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    matrix = weights.take("experts.down_proj.weight", *expected.mT.shape)
    assert torch.equal(matrix.dequantized(), expected.transpose(1, 2).flatten(0, 1))


def test_gptq_may_give_some_matrices_other_bits_and_groups(tmp_path):
    config = Gptq(dynamic={"-:.*gate": {}, "+:.*layer": {"bits": 8, "group_size": 64}}).config
    for writer in Gptq(), Gptq(8, 64):
        parts, expected = written(writer)
        assert torch.equal(
            saved(tmp_path, config, parts).take("layer.weight", *SHAPE).dequantized(), expected
        )


def test_only_a_bias_of_zeros_may_be_left_over(tmp_path):
    parts, _ = written(Gptq())
    weights = saved(tmp_path, Gptq().config, parts | {"bias": torch.zeros(192)})
    with pytest.raises(SetupError, match="no place for 1 weights, such as layer"):
        weights.check_all_taken()
    weights.take("layer.weight", *SHAPE)
    weights.check_all_taken()
    weights = saved(tmp_path, Gptq().config, parts | {"bias": torch.ones(192)})
    weights.take("layer.weight", *SHAPE)
    with pytest.raises(SetupError, match=r"such as layer\.bias"):
        weights.check_all_taken()


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("W4A16", "weight_scale", None, "lacks weight_scale"),
        ("W4A16", "weight_scale", lambda scale: scale.T, r"weight_scale has the shape \(8, 192\)"),
        ("W4A16", "weight_scale", filled(math.nan), "not all finite"),
        ("W4A16", "weight_packed", lambda words: words.long(), "type int64, not int32"),
        ("W4A16", "weight_packed", lambda words: words[:0], r"shape \(0, 32\)"),
        ("W4A16", "weight_shape", filled(2**40), "weight_shape is"),
        ("W4A16-zeros", "weight_zero_point", None, "lacks weight_zero_point"),
        ("W4A16-actorder", "weight_g_idx", None, "lacks weight_g_idx"),
        ("FP8", "weight", filled(math.nan), "weights are NaN"),
        ("FP8", "weight", filled(-math.nan), "weights are NaN"),
        ("FP8", "weight", lambda codes: codes.to(torch.float8_e5m2), "type float8_e5m2"),
        ("fp8-block", "weight_scale_inv", lambda scale: scale[:1], r"says \(2, 2\)\. Or else .* \(1, 1\)"),
        ("NVFP4", "weight_global_scale", filled(0), "not all finite"),
        ("NVFP4", "weight_global_scale", filled(math.inf), "infinite"),
        ("MXFP4", "weight_scale", filled(255), "not all finite"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(256), "no place for pre_quant_scale"),
        ("awq", "qweight", None, "lacks qweight"),
        ("awq", "qzeros", None, "lacks qzeros"),
        ("gptq-desc_act", "g_idx", None, "lacks g_idx"),
        ("gptq", "g_idx", lambda groups: groups - 1, "does not put 32 inputs in each group"),
    ],
)
def test_a_damaged_matrix_gets_one_line(tmp_path, name, part, change, message):
    parts, _ = written(WRITERS[name])
    whole = parts.pop(part, None)
    weights = saved(tmp_path, WRITERS[name].config, parts | ({part: change(whole)} if change else {}))
    with pytest.raises(SetupError, match=rf"model\.safetensors: .* layer\.weight: .*{message}") as refusal:
        weights.take("layer.weight", *SHAPE)
    assert "\n" not in str(refusal.value)


def test_quantized_tensors_need_their_config(tmp_path):
    with pytest.raises(SetupError, match=r"type I32, and config\.json has no quantization_config"):
        saved(tmp_path, None, written(Awq())[0])


def test_a_norm_cannot_be_quantized(tmp_path):
    weights = saved(tmp_path, Awq().config, {"weight": torch.zeros(4, dtype=torch.int8)})
    with pytest.raises(SetupError, match="unsupported type I8"):
        weights.take("layer.weight", 4)


def compressed(format="pack-quantized", **weights):
    group = {"weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method: 'bitsandbytes' is not supported; .* awq, gptq"),
        ({"bits": 4, "group_size": 64}, "quant_method: it is not stated"),
        ("gptq", "Expected `object`"),
        ({"quant_method": "gptq"}, "missing required field `bits`"),
        ({"quant_method": "gptq", "bits": 5}, "bits: 5"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size: groups of 0"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "bitblas"}, "'bitblas'"),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "'int16'"),
        ({"quant_method": "awq", "version": "GEMV"}, "version: 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "'llm-awq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        (compressed("marlin-24"), "format: 'marlin-24'"),
        (compressed(type="float"), "'float4'"),
        (compressed(group_size=24), "groups of 24"),
        (compressed(strategy="attn_head"), "'attn_head'"),
        (compressed("nvfp4-pack-quantized", type="float", symmetric=False), "symmetric"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_another_method_or_variant_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(SetupError, match=rf"^config\.json: quantization_config: .*{message}"):
        read_schemes({"quantization_config": config}, tmp_path)


def test_the_other_places_of_the_config(tmp_path):
    (scheme,) = read_schemes({"quantization_config": compressed()}, tmp_path)
    assert read_schemes({"text_config": {"quantization_config": compressed()}}, tmp_path) == (scheme,)
    assert read_schemes({"compression_config": compressed()}, tmp_path) == (scheme,)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    shape = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 16}
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), attention_bias=True, **shape)


@pytest.mark.parametrize(
    "names",
    ["W4A16-actorder", "NVFP4", "fp8-block", "awq", "gptq-3", "gptq-8", "W4A16 W8A8 FP8-channel MXFP4"],
)
def test_logits_match_transformers_on_the_dequantized_weights(llama, tmp_path, names):
    quantized, dense = quantized_copy(llama, tmp_path, *(WRITERS[name] for name in names.split()))
    assert_logits_match(quantized, dense, activations="float32")


def test_a_quantized_embedding_and_head(llama, tmp_path):
    quantized, dense = quantized_copy(
        llama, tmp_path, WRITERS["W4A16-zeros"], matrices="embed_tokens|lm_head"
    )
    assert_logits_match(quantized, dense, activations="float32")


def test_gpt2_whose_dense_matrices_are_transposed(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "gpt2", hidden_size=64)
    assert_logits_match(*quantized_copy(source, tmp_path, Gptq()), activations="float32")


def test_modelopt_may_have_its_config_in_a_file_of_its_own_or_name_no_method(llama, tmp_path):
    folder, _ = quantized_copy(llama, tmp_path, ModelOpt())
    expected = load(folder).complete([request([5, 6, 7], logprobs=3)])
    edit_config(folder, quantization_config=None)
    content = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))
    assert load(folder).complete([request([5, 6, 7], logprobs=3)]) == expected
    edit_config(folder, quantization_config={"quant_algo": "NVFP4", "quant_library": "modelopt"})
    assert load(folder).complete([request([5, 6, 7], logprobs=3)]) == expected
