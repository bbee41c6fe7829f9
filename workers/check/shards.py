"""The shards together against one device, on a narrow model with the real one's heads."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sameseed.kernels.operands import NONE, pages_for
from sameseed.workers.check.finding import Finding
from sameseed.workers.check.kernels import same_bits
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.quantizing import QuantizingWeights
from sameseed.workers.model.shard import Shard
from sameseed.workers.model.spec import LayerSpec, ModelSpec
from sameseed.workers.model.weights import RandomWeights
from sameseed.workers.running.runner import Runner
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.steps import CachePlaces, Chunk, ForwardPlan

_WIDTH, _EXPERTS = 256, 4


def same_as_one_device(decoder: Decoder, tokens: int) -> Finding:
    spec = _narrowed(decoder.spec, tokens)

    def result(shard: Shard) -> Tensor:
        dense = RandomWeights(decoder.dtype)
        weights = (
            QuantizingWeights(dense, 4) if any(each.coding for each in decoder.layer_matrices) else dense
        )
        return _logits(load_decoder(spec, weights, decoder.kernels, tokens, shard=shard), tokens)

    whole, split = result(Shard()), result(decoder.shard)
    holds = same_bits(whole, split) and bool(whole.isfinite().all())
    return Finding(f"{decoder.shard.count} shards", "give the bits of one device", holds, f"{tokens} tokens")


def _narrowed(spec: ModelSpec, tokens: int) -> ModelSpec:
    """It has one layer of each kind."""

    def narrowed(layer: LayerSpec) -> LayerSpec:
        experts = layer.experts and replace(layer.experts, count=_EXPERTS, chosen=2)
        return replace(layer, experts=experts, mlp_width=0, cache_of=None)

    return replace(
        spec,
        layers=tuple(dict.fromkeys(map(narrowed, spec.layers))),
        logits=_WIDTH,
        width=spec.width if spec.style == "gpt2" else _WIDTH,  # GPT-2's width is that of its heads
        mlp_width=_WIDTH,
        learned_positions=tokens if spec.learned_positions else 0,
    )


def _logits(decoder: Decoder, tokens: int) -> Tensor:
    sizes, kinds = (
        Sizes(context=tokens, slots=1, pages=pages_for(tokens), step_tokens=tokens),
        decoder.cache_bytes,
    )
    pages = np.arange(sizes.pages, dtype=np.int32).tobytes()
    places = CachePlaces({kind: pages for kind in kinds if kind is not None}, NONE if None in kinds else None)
    runner = Runner(decoder, sizes, decoder.spec.logits, None)
    ids = torch.arange(tokens).mul(37).remainder(decoder.spec.logits).tolist()
    runner.forward(ForwardPlan([Chunk(ids, 0, places)], [], needs_logits=True))
    device = decoder.kernels.device
    logits = torch.empty(tokens, decoder.spec.logits, device=device)
    decoder.predict(torch.arange(tokens, dtype=torch.int32, device=device), runner.activations, logits)
    return logits.cpu()
