"""The tensors in which a safetensors file stores one quantized matrix, and what all layouts do with them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sameseed.kernels.quantized import Grid

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class MisfitError(ValueError):
    """The tensors are not those of the scheme that was tried."""


@dataclass(frozen=True)
class StoredMatrix:
    parts: dict[str, Tensor]  # those not yet taken, by the end of their names, such as `weight_scale`
    outputs: int
    inputs: int

    def take(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> Tensor:
        if name not in self.parts:
            raise MisfitError(f"it lacks {name}")
        tensor = self.parts.pop(name)
        if tensor.dtype not in dtypes:
            problem = f"its {name} has the type {tensor.dtype}, not {' or '.join(map(str, dtypes))}"
            raise MisfitError(problem.replace("torch.", ""))
        # Writers differ in whether they keep a dimension of 1.
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise MisfitError(f"its {name} has the shape {tuple(tensor.shape)}; the config says {shape}")
        return tensor.reshape(shape)

    def blocks(self, block: tuple[int, int]) -> tuple[int, int]:
        """How many blocks there are, down and across."""
        return math.ceil(self.outputs / block[0]), math.ceil(self.inputs / block[1])

    def grid(self, values: Tensor, block: tuple[int, int]) -> Grid:
        """From a number for each block. It is a copy, so it does not keep the file mapped."""
        if not values.isfinite().all():
            raise ValueError("its scales are not all finite")
        return Grid(values[torch.arange(self.outputs) // block[0]].contiguous(), min(block[1], self.inputs))


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, as uint8. A row is a stream of bits, the lowest first."""
    fields, size = math.lcm(bits, 8) // bits, math.lcm(bits, 8) // 8  # the shortest run of whole bytes
    stream = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if spare := -stream.shape[1] % size:
        stream = torch.nn.functional.pad(stream, (0, spare))
    runs = stream.unflatten(1, (-1, size))
    result: Tensor = runs.new_empty(*runs.shape[:2], fields)
    for field in range(fields):
        byte, shift = divmod(field * bits, 8)
        value = runs[..., byte] >> shift
        if shift + bits > 8:
            value |= runs[..., byte + 1] << (8 - shift)
        result[..., field] = value.bitwise_and_(2**bits - 1)
    return result.flatten(1)[:, :count].contiguous()
