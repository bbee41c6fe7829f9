from dataclasses import replace

import pytest
import torch

from sameseed.kernels.gpu.experts import dispatch, matmul
from sameseed.kernels.operands import NONE, Router, Routes, Stack
from sameseed.kernels.reference import ReferenceKernels
from sameseed.workers.check.kernels import relative_error
from sameseed.workers.check.trial import indexes, moved, unwritten
from tests.kernels.gpu.device.conftest import ON_GPU
from tests.kernels.gpu.device.test_kernels import normal
from tests.kernels.gpu.forms import FORMS, random_matrix


def routes_for(kernels, logits, chosen, real):
    """Also the token that each copy is of."""
    (tokens, experts), whole = logits.shape, torch.int32
    groups = min(experts, tokens * chosen)
    routes = Routes(
        unwritten(kernels, tokens, chosen, dtype=whole),
        unwritten(kernels, tokens, chosen),
        *unwritten(kernels, 2 * groups + 1, dtype=whole).tensor_split([groups]),
    )
    x, copies = torch.arange(float(tokens))[:, None], unwritten(kernels, tokens * chosen, 1)
    operands = moved(x, kernels), moved(logits, kernels), Router(renormalized=False)
    kernels.dispatch(*operands, indexes(kernels, [real]), routes, copies)
    return moved(routes, ReferenceKernels()), copies.cpu()


def test_copies_are_placed_as_by_the_reference_beyond_one_tile_of_them(kernels, monkeypatch):
    tokens, experts = (4096, 512) if ON_GPU else (5, 40)
    if not ON_GPU:
        monkeypatch.setattr(dispatch.COPIES_TILE, "value", 16)
    logits = normal(kernels, torch.float32, tokens, experts).mul(2).round().cpu()
    (ours, copies), (expected, expected_copies) = (
        routes_for(each, logits, 10, tokens - 1) for each in (kernels, ReferenceKernels())
    )
    torch.testing.assert_close((vars(ours), copies), (vars(expected), expected_copies), equal_nan=True)


def test_logits_that_are_not_finite_choose_distinct_experts_and_spoil_only_their_token(kernels):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan] * 5, [-inf] * 5, [0, 1, 2, -nan, 4], [-inf, -inf, -inf, 1, -inf]])
    routes, _ = routes_for(kernels, logits, 3, real=4)
    choices = routes.experts[torch.searchsorted(routes.starts, routes.places, right=True) - 1]
    assert choices.tolist() == [[0, 1, 2], [0, 1, 2], [3, 4, 2], [3, 0, 1]]
    assert routes.weights[:3].isnan().all()
    assert routes.weights[3].tolist() == [1, 0, 0]


def test_a_step_of_only_padding_has_no_groups(kernels):
    routes, _ = routes_for(kernels, torch.zeros(1, 3), 2, real=0)
    assert (routes.places.tolist(), routes.experts.tolist()) == ([[NONE] * 2], [NONE] * 2)
    assert routes.starts.tolist() == [0] * 3


@pytest.mark.parametrize("form", ["dense", *FORMS])
def test_a_stack_multiplies_its_own_groups_alike_in_every_tile(kernels, form):
    """The stack has the experts 2 to 4. 3 is unused, and is NaN. The groups of 1 and 5 are other stacks'."""
    crowd, inputs, outputs, padded = (300, 2880, 1000, 1008) if ON_GPU else (17, 40, 21, 32)
    dtype, starts = torch.bfloat16, [0, 1, 1 + crowd, 3 + crowd, 4 + crowd, 4 + crowd]
    if form == "dense":
        weight = dense = normal(kernels, dtype, 3 * padded, inputs).cpu()
    else:
        dense = (weight := random_matrix(form, 3 * padded, inputs)).dequantized()
    x, bias = normal(kernels, dtype, starts[-1], inputs), torch.arange(3.0 * padded) / padded
    for part in [bias, *([weight] if form == "dense" else [grid.values for grid in weight.coding.grids])]:
        part[padded : 2 * padded] = torch.nan
    routes = Routes(None, None, indexes(kernels, [1, 2, 4, 5, NONE]), indexes(kernels, starts))
    stack = Stack(kernels.pack(weight, bias), range(2, 5))

    tiles = matmul.tiles_for(kernels.card, x, stack.matrix)
    results = []
    for tile in tiles if ON_GPU else {tiles[-1], tiles[0 if form in ("dense", "table") else -1]}:
        results.append(unwritten(kernels, len(x), outputs + 2))
        matmul.launch(x, stack, routes, results[-1][:, 1:-1], tile)
    own = results[0][1:-1, 1:-1]
    assert all(out[1:-1, 1:-1].equal(own) and out.isfinite().sum() == own.numel() for out in results)

    reference, expected = ReferenceKernels(), torch.empty(len(x), outputs)
    stack = replace(stack, matrix=reference.pack(dense, bias))
    reference.expert_matmul(x.cpu(), stack, moved(routes, reference), expected)
    assert relative_error(own.cpu(), expected[1:-1]) < 0.016
