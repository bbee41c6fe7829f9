"""Every matmul tile on every weight: its time, to choose tiles by, and its bits, which must agree."""

import hashlib
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu.peers import matmul_cases
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.tables import print_table
from benchmarks.gpu.timing import replayed_seconds
from sameseed.kernels.gpu import TritonKernels, matmul

HASHED_ROWS = 8  # the tiles' whole results are compared on the card, and these last rows name them


def sweep(kernels: TritonKernels, scale: Scale) -> None:
    tiles, differing = matmul.tiles_for(kernels.card, torch.bfloat16), []

    def rows() -> Iterator[list[str]]:
        for case, x, weights, out in matmul_cases(kernels, scale):
            exact, first = torch.empty_like(out, dtype=torch.float32), None
            for tile in tiles:
                matmul.launch(x, weights[0], exact.fill_(torch.nan), tile)
                first = exact.clone() if first is None else first
                if not exact.equal(first):
                    differing.append(f"{tile} on {case}")
            calls = [[partial(matmul.launch, x, weight, out, tile) for weight in weights] for tile in tiles]
            chosen = matmul.choose(tiles, len(x), weights[0].outputs, kernels.card)
            cells = [
                f"**{time * 1e6:.1f}**" if tile == chosen else f"{time * 1e6:.1f}"
                for tile, time in zip(tiles, replayed_seconds(kernels, *calls), strict=True)
            ]
            yield [case, *cells, hashlib.sha256(exact[-HASHED_ROWS:].cpu().numpy()).hexdigest()[:8]]

    print("\nMicroseconds, with the chosen tile in bold.")
    print_table(["Weight", *(f"{tile.rows} x {tile.outputs}" for tile in tiles), "Bits of all"], rows())
    if differing:
        raise SystemExit(f"These give other bits than the first tile: {'; '.join(differing)}")
