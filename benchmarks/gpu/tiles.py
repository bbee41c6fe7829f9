"""Every matmul tile on every weight: its time, to choose tiles by, and its bits, which must agree."""

import hashlib
from functools import partial
from types import ModuleType

import torch

from benchmarks.gpu.peers import MatmulCase, matmul_cases
from benchmarks.gpu.scale import Scale
from benchmarks.gpu.tables import print_table
from benchmarks.gpu.timing import replayed_seconds
from sameseed.kernels.gpu import TritonKernels, matmul
from sameseed.kernels.gpu.matmul import Tile
from sameseed.kernels.gpu.quantized import matmul as quantized
from sameseed.kernels.operands import Matrix

HASHED_ROWS = 8  # the tiles' whole results are compared on the card, and these last rows name them


def sweep(kernels: TritonKernels, scale: Scale) -> None:
    cases, differing = list(matmul_cases(kernels, scale)), []

    def row(
        case: MatmulCase, kernel: ModuleType, tiles: tuple[Tile, ...], weights: list[Matrix]
    ) -> list[str]:
        exact, first = torch.empty_like(case.out, dtype=torch.float32), None
        for tile in tiles:
            kernel.launch(case.x, weights[0], exact.fill_(torch.nan), tile)
            first = exact.clone() if first is None else first
            if not exact.equal(first):
                differing.append(f"{tile} of {kernel.__name__} on {case.name}")
        calls = [
            [partial(kernel.launch, case.x, weight, case.out, tile) for weight in weights] for tile in tiles
        ]
        chosen = kernel.choose(tiles, len(case.x), weights[0].outputs, kernels.card)
        cells = [
            f"**{time * 1e6:.1f}**" if tile == chosen else f"{time * 1e6:.1f}"
            for tile, time in zip(tiles, replayed_seconds(kernels, *calls), strict=True)
        ]
        return [case.name, *cells, hashlib.sha256(exact[-HASHED_ROWS:].cpu().numpy()).hexdigest()[:8]]

    def headings(weight: str, tiles: tuple[Tile, ...]) -> list[str]:
        return [weight, *(f"{tile.rows} x {tile.outputs}" for tile in tiles), "Bits of all"]

    print("\nMicroseconds, with the chosen tile in bold.")
    tiles = matmul.tiles_for(kernels.card, torch.bfloat16)
    print_table(headings("Dense weight", tiles), (row(case, matmul, tiles, case.dense) for case in cases))
    tiles = quantized.tiles_for(kernels.card, torch.bfloat16, cases[0].four_bit[0])
    print_table(
        headings("4-bit weight", tiles), (row(case, quantized, tiles, case.four_bit) for case in cases)
    )
    if differing:
        raise SystemExit(f"These give other bits than the first tile: {'; '.join(differing)}")
