"""GGUF's quantized types, read into `Quantized` without loss. A block holds 32 or 256 weights of one row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sameseed.kernels.quantized import Coding, Grid, Quantized
from sameseed.workers.model.formats.floats import DOUBLED_FP4
from sameseed.workers.model.formats.integers import INT4

Array = NDArray[Any]

_UNSIGNED = tuple(range(16))
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_BLOCKS_AT_ONCE = 8192  # so that the temporary arrays stay small


def _bits(data: Array, width: int, stride: int) -> Array:
    """Unpack fields of `width` bits: the lowest field of `stride` bytes, then their next one, and so on."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    fields: Array = (data.reshape(len(data), -1, 1, stride) >> shifts) & ((1 << width) - 1)
    return fields.reshape(len(data), -1)


def _joined(low: Array, high: Array, zero: int = 0) -> Array:
    """Integers that are stored as four low bits and some high ones."""
    unsigned: Array = low | high << 4
    return unsigned.view(np.int8) - zero


def _six_bits(blocks: Array, which: int) -> Array:
    """Q4_K and Q5_K pack 8 scales (`which` is 0) and 8 minimums (1) into 12 bytes."""
    own, shared = blocks["s"][:, 4 * which : 4 * which + 4], blocks["s"][:, 8:]
    return np.hstack([own & 63, _joined(shared >> 4 * which & 15, own >> 6)])


def _half_power(blocks: Array) -> Array:
    """2 ** (e - 128), which suits the doubled table."""
    return np.ldexp(np.float32(1), blocks["e"].astype(np.int32) - 128)


@dataclass(frozen=True)
class _Type:
    layout: str  # a block's fields and their bytes, in order. d and m are float16.
    codes: Callable[[Array], Array]
    table: tuple[int, ...] = ()
    scale: Callable[[Array], list[Array]] = lambda b: [b["d"]]
    offset: Callable[[Array], list[Array]] = lambda b: []
    grid_type: torch.dtype = torch.float16

    @property
    def block(self) -> np.dtype[Any]:
        fields = [(field[0], int(field[1:])) for field in self.layout.split()]
        return np.dtype(
            [(name, "<f2", (1,)) if name in "dm" else (name, "u1", (size,)) for name, size in fields]
        )


def _nibbles(b: Array) -> Array:
    return _bits(b["q"], 4, 16)


def _k_scale(b: Array) -> list[Array]:
    return [_six_bits(b, 0), b["d"]]


def _k_offset(b: Array) -> list[Array]:
    return [_six_bits(b, 1), -b["m"]]


TYPES = {
    "Q8_0": _Type("d2 q32", lambda b: b["q"].view(np.int8)),
    "Q4_0": _Type("d2 q16", _nibbles, INT4),
    "Q4_1": _Type("d2 m2 q16", _nibbles, _UNSIGNED, offset=lambda b: [b["m"]]),
    "Q5_0": _Type("d2 h4 q16", lambda b: _joined(_nibbles(b), _bits(b["h"], 1, 1), 16)),
    "Q5_1": _Type(
        "d2 m2 h4 q16", lambda b: _joined(_nibbles(b), _bits(b["h"], 1, 1)), offset=lambda b: [b["m"]]
    ),
    "Q2_K": _Type(
        "s16 q64 d2 m2",
        lambda b: _bits(b["q"], 2, 32),
        _UNSIGNED,
        scale=lambda b: [b["s"] & 15, b["d"]],
        offset=lambda b: [b["s"] >> 4, -b["m"]],
    ),
    "Q3_K": _Type(
        "h32 q64 s8 t4 d2",
        lambda b: (_bits(b["q"], 2, 32) | _bits(b["h"], 1, 32) << 2) + 4,  # -4 to 3, in the table
        INT4,
        scale=lambda b: [_joined(_bits(b["s"], 4, 8), _bits(b["t"], 2, 4), 32), b["d"]],
    ),
    "Q4_K": _Type("d2 m2 s12 q128", lambda b: _bits(b["q"], 4, 32), _UNSIGNED, _k_scale, _k_offset),
    "Q5_K": _Type(
        "d2 m2 s12 h32 q128",
        lambda b: _joined(_bits(b["q"], 4, 32), _bits(b["h"], 1, 32)),
        scale=_k_scale,
        offset=_k_offset,
    ),
    "Q6_K": _Type(
        "q128 h64 s16 d2",
        lambda b: _joined(_bits(b["q"], 4, 64), _bits(b["h"], 2, 32), 32),
        scale=lambda b: [b["s"].view(np.int8), b["d"]],
    ),
    "IQ4_NL": _Type("d2 q16", _nibbles, _IQ4),
    "IQ4_XS": _Type(
        "d2 t2 s4 q128",
        _nibbles,
        _IQ4,
        scale=lambda b: [_joined(_bits(b["s"], 4, 1), _bits(b["t"], 2, 1), 32), b["d"]],
    ),
    "MXFP4": _Type("e1 q16", _nibbles, DOUBLED_FP4, lambda b: [_half_power(b)], grid_type=torch.bfloat16),
}


def read_blocks(type_name: str, data: Array, outputs: int, inputs: int) -> Quantized:
    """`data` is the matrix's bytes."""
    kind = TYPES[type_name]
    blocks = data.reshape(-1).view(kind.block)
    codes = np.empty((len(blocks), outputs * inputs // len(blocks)), np.uint8 if kind.table else np.int8)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        codes[start : start + _BLOCKS_AT_ONCE] = kind.codes(blocks[start : start + _BLOCKS_AT_ONCE])

    def grid(values: Array) -> Grid:
        by_row = torch.from_numpy(values.copy()).to(kind.grid_type).view(outputs, -1)
        return Grid(by_row, inputs // by_row.shape[1])

    scale, offset = tuple(map(grid, kind.scale(blocks))), tuple(map(grid, kind.offset(blocks)))
    coding = Coding(table=kind.table, scale=scale, offset=offset)
    return Quantized(torch.from_numpy(codes).view(outputs, inputs), coding)
