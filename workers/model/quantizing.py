"""The setting `quantize`: rounds a checkpoint's matrices as they are loaded."""

import math
import re

import torch
from torch import Tensor

from sameseed.core.checkpoint.quantization import ALREADY_QUANTIZED
from sameseed.core.errors import SetupError
from sameseed.kernels.quantized import WIDE_SPAN, Coding, Grid, Quantized, Weight
from sameseed.workers.model.formats.integers import INT4
from sameseed.workers.model.weights import Weights, is_transposed

BITS = {"int8": 8, "int4": 4}
_VOCABULARY = re.compile(r"embed_tokens|wte|lm_head")  # kept at 8 bits, since they suffer most at 4
# These are small, and either never multiplied or in charge of a choice that much depends on.
_KEPT = re.compile(r"(^wpe|conv1d|mlp\.gate|shared_expert_gate|in_proj_[ab]+)\.weight$|bias$")
_CHUNK = 2**18  # weights at a time, so that the float32 copy stays in the cache


class QuantizingWeights:
    integer_coded = True

    def __init__(self, source: Weights, bits: int) -> None:
        self._source, self._bits = source, bits
        self.dtype = source.dtype

    def take(self, name: str, *shape: int) -> Weight:
        weight = self._source.take(name, *shape)
        if isinstance(weight, Quantized):
            raise SetupError(ALREADY_QUANTIZED)
        if weight.ndim == 1 or _KEPT.search(name):
            return weight
        bits = 8 if _VOCABULARY.match(name) else self._bits
        matrix = quantize(weight.T if is_transposed(name) else weight.flatten(0, -2), bits)
        if not matrix.coding.scale[0].values.isfinite().all():
            raise SetupError(f"quantize: {name} has values that are not finite, or too large for its scales")
        return matrix

    def holds(self, name: str) -> bool:
        return self._source.holds(name)


def quantize(weight: Tensor, bits: int) -> Quantized:
    """To 4 or 8 bits, with a float16 scale for each 32 inputs.

    Each step is exact or one correctly rounded operation, so every machine gets the same bits.
    """
    outputs, inputs = weight.shape
    groups, step = math.ceil(inputs / WIDE_SPAN), math.ceil(_CHUNK / inputs)
    codes = weight.new_empty(outputs, inputs, dtype=torch.uint8 if bits == 4 else torch.int8)
    scales = weight.new_empty(outputs, groups, dtype=torch.float16)
    buffer = weight.new_zeros(step, groups, WIDE_SPAN, dtype=torch.float32)  # zeros fill a short last group
    for source, own_codes, own_scales in zip(
        *(part.split(step) for part in (weight, codes, scales)), strict=True
    ):
        grouped = buffer[: len(source)]
        values = grouped.flatten(1)[:, :inputs].copy_(source)
        divisors = own_scales.copy_(_scales(grouped, bits)).float()
        grouped.div_(divisors.where(divisors != 0, 1)[..., None]).round_()
        own_codes.copy_(values.clamp_(-8, 7).add_(8) if bits == 4 else values.clamp_(-127, 127))
    return Quantized(codes, Coding(table=INT4 if bits == 4 else (), scale=(Grid(scales, WIDE_SPAN),)))


def _scales(groups: Tensor, bits: int) -> Tensor:
    low, high = groups.amin(-1), groups.amax(-1)
    extreme = high.where(high > -low, low)
    # With 4 bits the extreme becomes -8, whatever its sign, so that all 16 codes are of use.
    scales = extreme / -8 if bits == 4 else extreme.abs() / 127
    return scales + 0.0  # amin may return either of 0.0 and -0.0
