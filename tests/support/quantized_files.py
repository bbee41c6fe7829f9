"""Quantized copies of a tiny checkpoint, in each safetensors format.

compressed-tensors writes its own formats, and gives the expected weights of all but GPTQ: it has converters
from AWQ, ModelOpt and FP8. Those files get random codes, which reach more cases than rounding does.
"""

import json
import math
import re
import shutil

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert import (
    AutoAWQConverter,
    FP8BlockDequantizer,
    ModelOptNvfp4Converter,
)
from compressed_tensors.quantization import QuantizationConfig, dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

MATRICES = r"(_proj|c_attn|c_fc)\.weight"


def quantized_copy(source, folder, *writers, matrices=MATRICES):
    """Writes `folder`/quantized, and `folder`/dense with the weights that it stands for.

    Several writers of compressed-tensors take turns.
    """
    stored, dense = (load_file(source / "model.safetensors") for _ in range(2))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for index, name in enumerate([name for name in stored if re.search(matrices, name)]):
            weight, turned = stored.pop(name).float(), name.startswith("transformer.h.")
            parts, expected = writers[index % len(writers)].write(weight.T if turned else weight)
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
            dense[name] = expected.T if turned else expected
    config = writers[0].config
    if len(writers) > 1:
        groups = {f"group_{i}": writer.config["config_groups"]["group_0"] for i, writer in enumerate(writers)}
        config = config | {"format": "mixed-precision", "config_groups": groups}
    for name, tensors in ("quantized", stored), ("dense", dense):
        shutil.copytree(source, folder / name)
        copies = {key: value.contiguous().clone() for key, value in tensors.items()}
        save_file(copies, folder / name / "model.safetensors")
    edit_config(folder / "quantized", quantization_config=config)
    return folder / "quantized", folder / "dense"


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


class CompressedTensors:
    def __init__(self, preset, *, scales=torch.bfloat16, shuffled=False, **weights):
        self.scheme, self.scales, self.shuffled = preset_name_to_scheme(preset, ["Linear"]), scales, shuffled
        arguments = self.scheme.weights
        self.scheme.weights = type(arguments)(**arguments.model_dump(exclude={"zp_dtype"}) | weights)
        self.scheme.format = infer_module_format(torch.nn.Linear, self.scheme).value
        config = QuantizationConfig(config_groups={"group_0": self.scheme}, format=self.scheme.format)
        self.config = config.model_dump(mode="json") | {"sparsity_config": {}, "transform_config": {}}
        if shuffled:  # as versions up to 0.12 wrote it
            self.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def write(self, weight):
        arguments, state = self.scheme.weights, {"weight": weight}
        height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        blocks = weight.shape if arguments.strategy == "tensor" else (height, width)
        high, low = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None], blocks, ceil_mode=True)[0]
            for sign in (1, -1)
        )
        if arguments.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(low, high, arguments, state.get("weight_global_scale"))
        state |= {"weight_scale": scale.to(self.scales).float(), "weight_zero_point": zero}
        parts = BaseCompressor.get_value_from_registry(self.scheme.format).compress(state, self.scheme)
        expected = _decompressed(parts, self.scheme)
        if parts["weight_scale"].dtype == torch.float32:
            parts["weight_scale"] = parts["weight_scale"].to(self.scales)
        if self.scheme.input_activations:
            parts["input_global_scale" if "weight_global_scale" in parts else "input_scale"] = torch.ones(1)
        if self.shuffled:
            columns, bits = torch.randperm(weight.shape[1]), arguments.num_bits
            codes = unpack_from_int32(parts["weight_packed"], bits, weight.shape)[:, columns]
            parts |= {"weight_packed": pack_to_int32(codes, bits), "weight_g_idx": (columns // width).int()}
            expected = expected[:, columns]
        return parts, expected


def _decompressed(parts, scheme):
    if "weight_global_scale" in parts:  # the library's own function would round the result to bfloat16
        outputs, pairs = parts["weight_packed"].shape
        values = unpack_fp4_from_uint8(parts["weight_packed"], outputs, 2 * pairs, torch.float32)
        scale, whole = parts["weight_scale"].float(), parts["weight_global_scale"]
        return dequantize(values, scale, args=scheme.weights, global_scale=whole)
    parts = parts | ({"weight_scale": scale.float()} if (scale := parts["weight_scale"]).itemsize > 1 else {})
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"].float()


def _converted(converter, parts, scheme):
    tensors = converter.process({f"layer.{part}": value for part, value in parts.items()})
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return _decompressed({name.removeprefix("layer."): value for name, value in tensors.items()}, scheme)


def _scales(largest, *shape):
    """With these, codes up to `largest` give weights of about the size of a tiny checkpoint's."""
    return (1 + torch.rand(shape)) / largest / 5


class Awq:
    def __init__(self, group_size=32):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}

    def write(self, weight):
        (outputs, inputs), size = weight.shape, self.config["group_size"]
        parts = {
            "qweight": torch.randint(-(2**31), 2**31, (inputs, outputs // 8), dtype=torch.int32),
            "qzeros": torch.randint(-(2**31), 2**31, (inputs // size, outputs // 8), dtype=torch.int32),
            "scales": _scales(8, inputs // size, outputs).half(),
        }
        scheme = CompressedTensors("W4A16_ASYM", group_size=size).scheme
        return parts, _converted(AutoAWQConverter(group_size=size), parts, scheme)


class Gptq:
    def __init__(self, bits=4, group_size=32, **config):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False} | config

    def write(self, weight):
        (outputs, inputs), config = weight.shape, self.config
        bits, size = config["bits"], inputs if config["group_size"] == -1 else config["group_size"]
        shape, middle = (math.ceil(inputs / size), outputs), 2 ** (bits - 1)
        codes, scales = torch.randint(2**bits, (inputs, outputs)), _scales(middle, *shape).half()
        zeros = torch.full(shape, middle) if config["sym"] else torch.randint(2**bits, shape)
        groups = (torch.randperm(inputs) if config.get("desc_act") else torch.arange(inputs)) // size
        fields = zeros if config.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 2**bits
        parts = {
            "qweight": pack_to_int32((codes - middle).to(torch.int8), bits, packed_dim=0),
            "qzeros": pack_to_int32((fields - middle).to(torch.int8), bits),
            "scales": scales,
            "g_idx": groups.int(),
        }
        return parts, ((codes - zeros[groups]) * scales.float()[groups]).T


class Fp8:
    def __init__(self, block, name="weight_scale_inv"):
        self.block, self.name = block, name
        self.config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}

    def write(self, weight):
        block = self.block or weight.shape
        scales = _scales(
            300, *(math.ceil(size / step) for size, step in zip(weight.shape, block, strict=True))
        )
        codes = (torch.randn(weight.shape) * 150).clamp(-448, 448).to(torch.float8_e4m3fn)
        converter = FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32)
        expected = converter.process({"layer.weight": codes, "layer.weight_scale_inv": scales})[
            "layer.weight"
        ]
        parts = {"weight": codes, self.name: scales if self.block else scales[0, 0]}
        return parts | {"activation_scale": torch.ones(())}, expected


class ModelOpt:
    def __init__(self):
        self.config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

    def write(self, weight):
        outputs, inputs = weight.shape
        parts = {
            "weight": torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8),
            "weight_scale": (torch.rand(outputs, inputs // 16) * 448).to(torch.float8_e4m3fn),
            "weight_scale_2": _scales(1000),
            "input_scale": torch.ones(()),
        }
        converter = ModelOptNvfp4Converter(targets=["layer"])
        return parts, _converted(converter, parts, CompressedTensors("NVFP4").scheme)
