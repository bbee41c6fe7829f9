"""How a CPU may round a matmul's inputs, to multiply faster. These definitions bind every processor."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Rounding = Literal["float32", "bfloat16", "int8"]

INT8_GROUP = 32  # consecutive inputs that share a scale
SMALLEST_PEAK = 2.0**-100  # a group with no larger input becomes zeros, since its scale has no inverse
# Smaller numbers become zero. No sum of products is then denormal, which processors would treat differently.
SMALLEST_BFLOAT16 = 2.0**-50


def rounded_to_bfloat16(x: Tensor) -> Tensor:
    x = x.bfloat16()
    return x.masked_fill(x.abs() < SMALLEST_BFLOAT16, 0)


def rounded_to_int8(x: Tensor) -> Tensor:
    """Each group as multiples of a 127th of its largest size, a tie going to the even multiple."""
    groups = functional.pad(x, (0, -x.shape[1] % INT8_GROUP)).unflatten(1, (-1, INT8_GROUP))
    peaks = groups.abs().amax(dim=2, keepdim=True)
    inverses = torch.where(peaks > SMALLEST_PEAK, torch.full_like(peaks, 127) / peaks, 0)
    rounded: Tensor = (groups * inverses).round() * (peaks / 127)
    return rounded.flatten(1)[:, : x.shape[1]]


def largest_cached(dtype: torch.dtype) -> float:
    """Keys and values beyond float16's range are clamped to it."""
    return torch.finfo(dtype).max if dtype == torch.float16 else torch.inf
