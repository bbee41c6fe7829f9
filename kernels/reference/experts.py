"""The definition of routing: which experts a token takes, and how their outputs are added."""

import torch
from torch import Tensor

from sameseed.kernels.operands import NONE, Router, Routes


def dispatch(x: Tensor, logits: Tensor, router: Router, routes: Routes, out: Tensor) -> None:
    """`logits` has no padding."""
    tokens = len(logits)
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : routes.places.shape[1]]
    weights = logits.softmax(dim=1).gather(1, chosen)
    if router.renormalized:
        weights = logits.gather(1, chosen).softmax(dim=1)
    if router.expert_scales is not None:
        weights = weights * router.expert_scales[chosen]
    routes.weights[:tokens] = weights

    places = chosen.flatten().argsort(stable=True).argsort().view_as(chosen)
    routes.places[:tokens], routes.places[tokens:] = places, NONE
    out[places] = x[:tokens, None]

    used, counts = chosen.unique(return_counts=True)
    routes.experts[: len(used)], routes.experts[len(used) :] = used, NONE
    routes.starts[: len(used)], routes.starts[len(used) :] = counts.cumsum(0) - counts, chosen.numel()


def combine(x: Tensor, routes: Routes, out: Tensor, shared: Tensor | None, gate: Tensor | None) -> None:
    real = routes.places[:, 0] != NONE
    total = (x[routes.places[real]].float() * routes.weights[real, :, None]).sum(dim=1)
    if shared is not None:
        total += shared[real].float() * (1 if gate is None else torch.sigmoid(gate[real]))
    out[real] = total.to(out.dtype)
