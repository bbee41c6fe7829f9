"""Memory for weights and KV pages, in huge pages where the system has them.

A step streams through all of it, and with 4 KiB pages each page costs a TLB miss.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_BLOCK = 64 << 20
_ALIGNMENT = 64


class Arena:
    """Hands out parts of large mappings. Memory is taken when written, and freed with the last part."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            self._rest = _map(max(size, _BLOCK))
        part, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return part.view(dtype).view(shape)


def _map(size: int) -> Tensor:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # only some Linux kernels have huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)
