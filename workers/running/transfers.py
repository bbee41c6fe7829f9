"""Copies between the host and the device. On a GPU they are queued behind its work, and nobody waits."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], target: Tensor) -> None:
    """Write the start of a vector. The caller may reuse `values` at once."""
    if target.is_cuda:
        # torch keeps the pinned copy until the card has read it.
        target[: len(values)].copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)
    else:
        target.numpy()[: len(values)] = values  # torch's copy would wake threads that then spin on our cores


class Download:
    """A tensor on the device, and its copy on the host. On a CPU they are the same tensor."""

    def __init__(self, *shape: int, device: torch.device) -> None:
        self.host = torch.zeros(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.device = self.host.to(device)
        self._copied = torch.cuda.Event() if device.type == "cuda" else None

    def start(self) -> None:
        if self._copied:
            self.host.copy_(self.device, non_blocking=True)
            self._copied.record()

    def wait(self) -> None:
        if self._copied:
            self._copied.synchronize()
