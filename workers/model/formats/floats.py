"""The layouts in which a weight is a float of 8 or 4 bits, times a scale."""

import math

import torch
from torch import Tensor

from sameseed.core.checkpoint.quantization import ALL, Scheme
from sameseed.kernels.quantized import Coding, Quantized
from sameseed.workers.model.formats.stored import FLOATS, StoredMatrix, unpacked

# Twice the values of FP4, which makes them integers. The scales are halved to match.
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Half of each MX scale, 2 ** (byte - 127). The last byte means "not a number".
_HALVED_POWERS = [*(math.ldexp(1, byte - 128) for byte in range(255)), math.nan]
_FP8, _BYTES = (torch.float8_e4m3fn,), (torch.uint8,)


def read_fp8(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    codes = stored.take("weight", _FP8, stored.outputs, stored.inputs)
    # In spite of its name, weight_scale_inv multiplies too.
    name = "weight_scale_inv" if "weight_scale_inv" in stored.parts else "weight_scale"
    scale = stored.grid(stored.take(name, FLOATS, *stored.blocks(scheme.block)), scheme.block)
    if codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF:
        raise ValueError("some of its weights are NaN")
    return Quantized(codes, Coding(scale=(scale,)))


def read_nvfp4(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    """compressed-tensors divides by the scale of the whole matrix."""
    whole = stored.take("weight_global_scale", FLOATS, 1, 1).float()
    if whole.isinf():
        raise ValueError("its weight_global_scale is infinite")
    return _nvfp4(stored, scheme, "weight_packed", whole.reciprocal())


def read_modelopt_nvfp4(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    """ModelOpt multiplies by it."""
    return _nvfp4(stored, scheme, "weight", stored.take("weight_scale_2", FLOATS, 1, 1).float())


def _nvfp4(stored: StoredMatrix, scheme: Scheme, name: str, factor: Tensor) -> Quantized:
    scales = stored.take("weight_scale", _FP8, *stored.blocks(scheme.block))
    grids = stored.grid(scales.half(), scheme.block), stored.grid(factor / 2, (ALL, ALL))
    return Quantized(_fp4_codes(stored, name), Coding(table=DOUBLED_FP4, scale=grids))


def read_mxfp4(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    exponents = stored.take("weight_scale", _BYTES, *stored.blocks(scheme.block))
    scale = stored.grid(torch.tensor(_HALVED_POWERS, dtype=torch.bfloat16)[exponents.int()], scheme.block)
    return Quantized(_fp4_codes(stored, "weight_packed"), Coding(table=DOUBLED_FP4, scale=(scale,)))


def mxfp4_experts(stack: StoredMatrix, experts: int) -> StoredMatrix:
    """gpt-oss's stack of experts, as one matrix that has all their rows."""
    groups = math.ceil(stack.inputs / 32)
    blocks = stack.take("blocks", _BYTES, experts, stack.outputs, groups, 16).flatten(2)
    scales = stack.take("scales", _BYTES, experts, stack.outputs, groups)
    rows = {"weight_packed": blocks.flatten(0, 1), "weight_scale": scales.flatten(0, 1)}
    return StoredMatrix(stack.parts | rows, experts * stack.outputs, stack.inputs)


def _fp4_codes(stored: StoredMatrix, name: str) -> Tensor:
    return unpacked(stored.take(name, _BYTES, stored.outputs, math.ceil(stored.inputs / 2)), 4, stored.inputs)
