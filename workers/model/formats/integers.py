"""The layouts in which a weight is (an integer - a zero point) * a scale."""

import math

import torch
from torch import Tensor

from sameseed.core.checkpoint.quantization import Scheme
from sameseed.kernels.quantized import Coding, Grid, Quantized
from sameseed.workers.model.formats.stored import FLOATS, MisfitError, StoredMatrix, unpacked

INT4 = tuple(range(-8, 8))
_WORDS = (torch.int32,)
_AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # of a word's nibbles, from the lowest


def read_packed(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    """compressed-tensors' `pack-quantized`."""
    shape = [stored.outputs, stored.inputs]
    if "weight_shape" in stored.parts:
        stated = stored.take("weight_shape", (torch.int32, torch.int64), 2).tolist()
        if stated != shape:
            raise MisfitError(f"its weight_shape is {stated}; the config says {shape}")
    words = stored.take("weight_packed", _WORDS, stored.outputs, _words(stored.inputs, scheme))
    return _compressed_tensor(stored, scheme, _signed(words, scheme, stored.inputs))


def read_int8(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    """compressed-tensors' `int-quantized`, which has a byte for each weight however few bits it uses."""
    values = stored.take("weight", (torch.int8,), stored.outputs, stored.inputs)
    if not -(2 ** (scheme.bits - 1)) <= int(values.min()) <= int(values.max()) < 2 ** (scheme.bits - 1):
        raise MisfitError(f"its weights do not fit {scheme.bits} bits")
    return _compressed_tensor(stored, scheme, values.clone())


def _compressed_tensor(stored: StoredMatrix, scheme: Scheme, values: Tensor) -> Quantized:
    down, across = stored.blocks(scheme.block)
    scales, zeros = stored.take("weight_scale", FLOATS, down, across), None
    if "weight_zero_point" in stored.parts and stored.parts["weight_zero_point"].dtype == torch.int32:
        words = stored.take("weight_zero_point", _WORDS, _words(down, scheme), across)
        zeros = _signed(words.T, scheme, down).T
    elif scheme.zero_points or "weight_zero_point" in stored.parts:
        zeros = stored.take("weight_zero_point", (torch.int8,), down, across)
    return _quantized(stored, scheme, values, scales, zeros, _order(stored, scheme, "weight_g_idx"))


def read_gptq(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    outputs, groups = stored.blocks(scheme.block)
    words = stored.take("qweight", _WORDS, _words(stored.inputs, scheme), outputs)
    scales = stored.take("scales", FLOATS, groups, outputs)
    zeros = unpacked(stored.take("qzeros", _WORDS, groups, _words(outputs, scheme)), scheme.bits, outputs)
    if scheme.layout == "gptq":  # the first version stores each zero point less one
        zeros = (zeros + 1) & (2**scheme.bits - 1)
    values, order = _signed(words.T, scheme, stored.inputs), _order(stored, scheme, "g_idx")
    return _quantized(stored, scheme, values, scales.T, _centred(zeros, scheme).T, order)


def read_awq(stored: StoredMatrix, scheme: Scheme) -> Quantized:
    outputs, groups = stored.blocks(scheme.block)

    def by_output(name: str, columns: int) -> Tensor:
        words = stored.take(name, _WORDS, columns, _words(outputs, scheme)).T.contiguous()
        fields = torch.empty(len(words), 8, columns, dtype=torch.uint8)
        for nibble, output in enumerate(_AWQ_OUTPUTS):
            fields[:, output] = (words >> 4 * nibble).bitwise_and_(15)
        return _centred(fields.flatten(0, 1)[:outputs], scheme)

    scales = stored.take("scales", FLOATS, groups, outputs)
    zeros = by_output("qzeros", groups) if scheme.zero_points or "qzeros" in stored.parts else None
    return _quantized(stored, scheme, by_output("qweight", stored.inputs), scales.T, zeros, None)


def _words(count: int, scheme: Scheme) -> int:
    return math.ceil(count * scheme.bits / 32)


def _signed(words: Tensor, scheme: Scheme, count: int) -> Tensor:
    return _centred(unpacked(words, scheme.bits, count), scheme)


def _centred(fields: Tensor, scheme: Scheme) -> Tensor:
    """In place: as int8, with the middle of the fields' range at 0."""
    return fields.sub_(2 ** (scheme.bits - 1)).view(torch.int8)


def _order(stored: StoredMatrix, scheme: Scheme, name: str) -> Tensor | None:
    """The order of the inputs that puts each group's together, or None if they are."""
    if not scheme.reordered and name not in stored.parts:
        return None
    groups, order = stored.take(name, (torch.int32, torch.int64), stored.inputs).long().sort(stable=True)
    inputs, size = torch.arange(stored.inputs), min(scheme.block[1], stored.inputs)
    if not torch.equal(groups, inputs // size):
        raise MisfitError(f"its {name} does not put {size} inputs in each group")
    return None if torch.equal(order, inputs) else order.int()


def _quantized(
    stored: StoredMatrix,
    scheme: Scheme,
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
) -> Quantized:
    """From int8 `values`, which it may overwrite, and a scale and a zero point for each block."""
    scale = stored.grid(scales, scheme.block)
    offset: tuple[Grid, ...] = ()
    if zeros is not None and zeros.any():
        offset = (stored.grid(-zeros.half(), scheme.block), scale)
        if scales.dtype == torch.float32:  # one grid of products then takes fewer bytes than two grids
            offset = (stored.grid(-zeros.float() * scales, scheme.block),)
    if order is not None:
        values = values.index_select(1, order)
    if scheme.bits > 4:
        return Quantized(values, Coding(scale=(scale,), offset=offset, order=order))
    codes = values.sub_(INT4[0]).view(torch.uint8)
    return Quantized(codes, Coding(table=INT4, scale=(scale,), offset=offset, order=order))
