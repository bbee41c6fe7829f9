"""Groups a step's tokens by adapter, in the blocks that the kernels take."""

from collections import defaultdict
from collections.abc import Iterable

from sameseed.kernels.operands import ADAPTER_BLOCK, NONE, blocks_for


def in_blocks(
    runs: Iterable[tuple[int | None, int]], tokens: int, adapters: int
) -> tuple[list[int], list[int]]:
    """The fields of `AdapterBlocks`, padded for so many tokens. A run is an adapter and a token count."""
    by_adapter: defaultdict[int, list[int]] = defaultdict(list)
    start = 0
    for adapter, count in runs:
        if adapter is not None:
            by_adapter[adapter] += range(start, start + count)
        start += count
    owners, rows = [], []
    for adapter, own in by_adapter.items():
        rows += own + [NONE] * (-len(own) % ADAPTER_BLOCK)
        owners += [adapter] * -(-len(own) // ADAPTER_BLOCK)
    spare = blocks_for(tokens, adapters) - len(owners)
    return owners + [NONE] * spare, rows + [NONE] * (spare * ADAPTER_BLOCK)
