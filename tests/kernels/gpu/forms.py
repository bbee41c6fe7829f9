"""Random quantized matrices, in forms that between them take each path of the Triton kernels."""

import torch

from sameseed.kernels.quantized import Coding, Grid, Quantized

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
ROW = 1 << 20
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FORMS = {  # the codes' type or table, then the grids of the scale and of the offset
    "steps": (tuple(range(-8, 8)), [(32, F16)], []),
    "steps with offsets": (tuple(range(16)), [(256, F16), (32, BF16)], [(96, F32), (128, F16)]),
    "table": (IQ4, [(16, F16), (ROW, F32)], []),
    "int8": (torch.int8, [(64, BF16)], [(32, F16)]),
    "float8": (torch.float8_e4m3fn, [(128, F32)], []),
}


def random_matrix(form, outputs, inputs, reordered=False):
    kind, scale, offset = FORMS[form]
    generator, table = torch.Generator().manual_seed(outputs), kind if isinstance(kind, tuple) else ()
    codes = torch.randint(16 if table else 256, (outputs, inputs), dtype=torch.uint8, generator=generator)
    if kind == torch.float8_e4m3fn:
        codes[codes & 127 == 127] = 0  # NaN

    def grids(spans):
        return tuple(
            Grid(torch.randn(outputs, -(-inputs // span), generator=generator).div(4).to(dtype), span)
            for span, dtype in spans
        )

    order = torch.randperm(inputs, generator=generator).int() if reordered else None
    coding = Coding(table=table, scale=grids(scale), offset=grids(offset), order=order)
    return Quantized(codes if table else codes.view(kind), coding)
