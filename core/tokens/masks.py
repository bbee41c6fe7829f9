"""Sets of tokens as bitmasks: bit t mod 32 of word t div 32 stands for token t."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint32]
Flags = NDArray[np.bool_]  # the same set, with one boolean for each token


def pack(flags: Flags) -> Mask:
    mask = np.zeros(-(-len(flags) // 32), "<u4")
    packed = np.packbits(flags, bitorder="little")
    mask.view(np.uint8)[: len(packed)] = packed
    return mask


def unpack(mask: Mask | bytes, size: int) -> Flags:
    octets = np.frombuffer(mask, np.uint8) if isinstance(mask, bytes) else mask.view(np.uint8)
    return np.unpackbits(octets, count=size, bitorder="little").view(np.bool_)


def mask_of(tokens: Collection[int], size: int) -> Mask:
    flags = np.zeros(size, np.bool_)
    flags[list(tokens)] = True
    return pack(flags)


def holds(mask: Mask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)
