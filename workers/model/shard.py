"""One of the devices that a model is split among.

Each matrix is split by its outputs, and attention by heads. So every sum is whole on one shard, shards only
gather each other's results, and any number of them gives the bits of one.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sameseed.core.errors import SetupError
from sameseed.kernels.interface import Kernels
from sameseed.workers.model.spec import ModelSpec

Gather = Callable[[Tensor], Tensor]  # all shards call it, and each gets everyone's tensor, stacked by rank


class Shard:
    """By default the only one, which has all of everything and never waits."""

    def __init__(self, rank: int = 0, count: int = 1, gather: Gather = lambda own: own[None]) -> None:
        self.rank, self.count, self.gather = rank, count, gather
        self._rooms: dict[torch.dtype, list[Tensor]] = {}

    def share(self, size: int) -> int:
        return -(-size // self.count)

    def part(self, size: int) -> slice:
        """All shards have equal parts, so the last ones overlap if their count does not divide `size`."""
        share = self.share(size)
        start = min(self.rank * share, size - share)
        return slice(start, start + share)

    def heads(self, count: int) -> range:
        """If there are fewer heads than shards, neighbours have the same one."""
        first = self.rank * count // self.count
        return range(first, first + self.share(count))

    def columns(self, whole: Tensor) -> Tensor:
        return whole if self.count == 1 else whole[:, self.part(whole.shape[1])]

    def complete(self, kernels: Kernels, whole: Tensor) -> None:
        """Each shard has written its own `columns`. Fill in the others."""
        if self.count > 1:
            kernels.in_order(partial(self._join, self.columns(whole), whole))

    def joined(self, kernels: Kernels, own: Tensor, width: int) -> Tensor:
        """All shards' columns side by side, until the next call."""
        if self.count == 1:
            return own
        whole = self._room(len(own) * width, own).view(-1, width)
        kernels.in_order(partial(self._join, own, whole))
        return whole

    def look_up(
        self, kernels: Kernels, ids: Tensor, entries: int, embed: Callable[[Tensor], None], out: Tensor
    ) -> None:
        """`embed` writes rows of the shard's `part` of a table to `out`. An id's owner has the true row."""
        if self.count == 1:
            embed(ids)
            return
        own_ids, start, share = self._room(len(ids), ids), self.part(entries).start, self.share(entries)

        def keep_owners_rows() -> None:
            owners = (ids // share).long().view(1, -1, 1).expand(1, *out.shape)
            torch.gather(self.gather(out), 0, owners, out=out[None])

        kernels.in_order(lambda: torch.clamp(ids - start, 0, share - 1, out=own_ids))
        embed(own_ids)
        kernels.in_order(keep_owners_rows)

    def least(self, value: float, device: torch.device) -> float:
        """The least of all shards' values."""
        return float(self.gather(torch.tensor([value], dtype=torch.float64, device=device)).min())

    def wait_for_all(self, device: torch.device) -> None:
        self.least(0, device)

    def _join(self, own: Tensor, whole: Tensor) -> None:
        width, share = whole.shape[1], own.shape[1]
        overlaps = (max(0, (rank + 1) * share - width) for rank in range(self.count))
        parts = [part[:, overlap:] for part, overlap in zip(self.gather(own), overlaps, strict=True)]
        torch.cat(parts, dim=1, out=whole)

    def _room(self, size: int, like: Tensor) -> Tensor:
        """All layers reuse it. An outgrown one is kept, since captured steps hold its address."""
        rooms = self._rooms.setdefault(like.dtype, [like.new_empty(0)])
        if len(rooms[-1]) < size:
            rooms.append(like.new_empty(max(size, 2 * len(rooms[-1]))))
        return rooms[-1][:size]


def check_divides(spec: ModelSpec, count: int) -> None:
    if not _divides(spec, count):
        possible = ", ".join(str(each) for each in range(1, spec.heads + 1) if _divides(spec, each))
        raise SetupError(
            f"tensor_parallel_size is {count}, which cannot divide this model's heads. These can: {possible}"
        )


def _divides(spec: ModelSpec, count: int) -> bool:
    """Each shard must get equally many heads, and equally many of the key heads that they share."""
    kinds = {
        (layer.delta.value_heads, layer.delta.key_heads)
        if layer.delta
        else (spec.heads, layer.kv_heads or spec.kv_heads)
        for layer in spec.layers
    }
    return all(heads % count == 0 and (keys % count == 0 or count % keys == 0) for heads, keys in kinds)
