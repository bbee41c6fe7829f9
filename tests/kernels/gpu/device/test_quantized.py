import pytest
import torch

from sameseed.kernels.gpu.quantized import matmul
from sameseed.workers.check.kernels import relative_error
from tests.kernels.gpu.device.conftest import ON_GPU
from tests.kernels.gpu.device.test_kernels import DTYPES, normal
from tests.kernels.gpu.forms import FORMS, random_matrix


@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_has_exactly_the_dequantized_values(kernels, form):
    table = random_matrix(form, 21, 300, reordered=form == "int8")
    ids, out = torch.tensor([20, 0, 11], dtype=torch.int32), torch.ones(3, 300, device=kernels.device)
    kernels.embed(ids.to(kernels.device), kernels.pack(table), out, scale=2, add=True)
    assert out.cpu().equal(2 * table.dequantized()[ids] + 1)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_a_product_fills_its_own_columns_of_a_wider_buffer(kernels, form, dtype):
    weight, bias = random_matrix(form, 27, 270, reordered=form == "steps"), torch.arange(27.0)
    x, wide = normal(kernels, dtype, 3, 270), torch.full((3, 33), torch.nan, device=kernels.device)
    kernels.matmul(x, kernels.pack(weight, bias), wide[:, 3:30])
    expected = x.float().cpu() @ weight.dequantized().T + bias
    assert relative_error(wide[:, 3:30].cpu(), expected) < max(2 * torch.finfo(dtype).eps, 1e-5)
    assert wide.isnan().sum() == 3 * 6


@pytest.mark.parametrize("form", FORMS if ON_GPU else ["steps with offsets"])
def test_every_tile_gives_the_same_bits(kernels, form):
    rows, inputs, outputs = (300, 4096, 1000) if ON_GPU else (19, 130, 70)
    x, weight = normal(kernels, torch.bfloat16, rows, inputs), random_matrix(form, outputs, inputs)
    packed = kernels.pack(weight)
    tiles = matmul.tiles_for(kernels.card, x.dtype, packed)
    results = [torch.full((rows, outputs), torch.nan, device=kernels.device) for _ in tiles]
    for tile, out in zip(tiles, results, strict=True):
        matmul.launch(x, packed, out, tile)
    assert len(tiles) > 1
    assert all(result.equal(results[0]) for result in results)
    assert relative_error(results[0].cpu(), x.float().cpu() @ weight.dequantized().T) < 0.016
