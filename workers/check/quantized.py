"""A trial of the matmul and the embedding on quantized weights of every form."""

from dataclasses import replace

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.quantized import Coding, Grid, Quantized
from sameseed.workers.check.trial import Trial, batch_of, unwritten

UNEVEN_TABLE = (-128, -90, -70, -55, -41, -30, -19, -8, 0, 9, 21, 35, 50, 71, 96, 127)


class QuantizedTrial(Trial):
    name = "quantized matmul"

    def draw_inputs(self) -> None:
        self.shape = replace(
            self.shape, width=min(self.shape.width, 1000), outputs=min(self.shape.outputs, 300)
        )
        half, brain, single = torch.float16, torch.bfloat16, torch.float32
        whole_row = self.shape.width
        shuffled = torch.randperm(whole_row, generator=self.generator).int()
        float8 = self.normal(self.shape.outputs, whole_row, scale=2).pow(3).clamp(-448, 448)
        self.forms = [
            self.form(self.codes(0, 16), [(32, half)], table=tuple(range(-8, 8))),
            self.form(
                self.codes(0, 16), [(32, half), (256, half)], [(32, half), (256, half)], tuple(range(16))
            ),
            self.form(self.codes(0, 16), [(16, half), (whole_row, single)], table=UNEVEN_TABLE),
            self.form(self.codes(-128, 128), [(96, brain)], [(96, half), (96, brain)], order=shuffled),
            self.form(self.codes(-127, 128), [(32, half)]),
            self.form(self.codes(-32, 32), [(16, half), (256, half)]),
            self.form(self.codes(-16, 16), [(16, single)], [(16, half)]),
            self.form(float8.to(torch.float8_e4m3fn), [(128, single)]),
        ]
        self.x = self.normal(self.rows, whole_row, dtype=self.activations)
        self.x[::4, :32] = 0
        self.bias, self.ids = self.normal(self.shape.outputs), self.integers(self.shape.outputs, self.rows)

    def codes(self, lowest: int, end: int) -> Tensor:
        codes = self.integers(end - lowest, self.shape.outputs, self.shape.width) + lowest
        return codes.to(torch.int8 if lowest else torch.uint8)

    def form(
        self,
        codes: Tensor,
        scale: list[tuple[int, torch.dtype]],
        offset: list[tuple[int, torch.dtype]] | None = None,
        table: tuple[int, ...] = (),
        order: Tensor | None = None,
    ) -> Quantized:
        def grids(kinds: list[tuple[int, torch.dtype]]) -> tuple[Grid, ...]:
            size = 0.01 ** (1 / max(len(kinds), 1))
            return tuple(
                Grid(self.normal(len(codes), -(-self.shape.width // span), dtype=dtype, scale=size), span)
                for span, dtype in kinds
            )

        return Quantized(
            codes, Coding(table=table, scale=grids(scale), offset=grids(offset or []), order=order)
        )

    def run(self, kernels: Kernels, rows: list[int], padding: int) -> list[Tensor]:
        x, ids = batch_of(kernels, self.x, rows, padding), batch_of(kernels, self.ids, rows, padding, 0)
        results = []
        for form in self.forms:
            weight, out = kernels.pack(form, self.bias), unwritten(kernels, len(x), self.shape.outputs)
            embedded = unwritten(kernels, *x.shape)
            kernels.matmul(x, weight, out)
            kernels.embed(ids, weight, embedded, scale=1.7)
            results += [out, embedded]
        return results
