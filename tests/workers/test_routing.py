"""A step reads only the experts that its tokens are routed to."""

import pytest
import torch

from harness.families import tiny_family
from harness.synthetic import vocabulary_of
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import Settings
from sameseed.workers.engine import Engine
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.startup import load_model
from tests.support.engines import request
from tests.support.reference import reference
from tests.workers.test_families import rewrite_weights

EXPERTS, CHOSEN, PROMPT = 24, 2, [5, 6, 7]


def reply(folder, graphs):
    """The start-up check is left out, since its own prompts take other experts."""
    decoder = load_model(Settings(), open_checkpoint(str(folder), weights=True), context=16)
    sizes = Sizes(context=16, slots=1, pages=1, step_tokens=8, graphs=graphs)
    return Engine(decoder, vocabulary_of(99), sizes).complete([request(PROMPT, max_tokens=3, logprobs=3)])[0]


def poison(folder, experts):
    def with_nan(weights):
        for layer, expert in experts:
            for part in ("w1", "w2", "w3"):
                weights[f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{part}.weight"] *= torch.nan
        return weights

    rewrite_weights(folder, with_nan)


@pytest.mark.parametrize("graphs", [(), (8,)], ids=["direct", "padded"])
def test_the_experts_that_no_token_takes_may_be_nan(tmp_path, graphs):
    folder = tiny_family(tmp_path, "mixtral", num_local_experts=EXPERTS, num_experts_per_tok=CHOSEN)
    expected = reply(folder, graphs)
    theirs = reference(folder)(torch.tensor([PROMPT + expected.tokens[:-1]]), output_router_logits=True)
    chosen = [logits.topk(CHOSEN).indices.flatten().tolist() for logits in theirs.router_logits]
    unused = [(layer, each) for layer, own in enumerate(chosen) for each in range(EXPERTS) if each not in own]
    assert len(unused) > EXPERTS

    poison(folder, unused)
    assert reply(folder, graphs) == expected
    poison(folder, [(0, chosen[0][0])])
    assert "not finite" in reply(folder, graphs).failure.message
