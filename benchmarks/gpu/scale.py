"""The report's sizes: those of an 8B model, or toy ones that the interpreter gets through."""

from dataclasses import dataclass, replace

import torch

from harness import synthetic
from harness.pinned import GPU_MODELS
from sameseed.core.settings import Settings
from sameseed.kernels.interface import Kernels
from sameseed.workers.check.trial import TrialShape
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.spec import ModelSpec
from sameseed.workers.model.weights import RandomWeights


@dataclass(frozen=True, kw_only=True)
class Scale:
    spec: ModelSpec
    vocabulary: int
    settings: Settings
    ragged_trial: TrialShape
    full_size_trial: TrialShape
    small_models: dict[str, tuple[ModelSpec, torch.dtype]]
    sequences: int  # of the decoding step that the targets are about
    context: int  # of each of them
    step_sequences: tuple[int, ...]  # of each step that is timed
    requests: int  # that arrive at once, for the engine's throughput
    prompt: int
    reply: int
    matmul_rows: tuple[int, ...]
    uncached_bytes: int  # of the weights that one timing runs through, or it would measure the L2 cache
    copy_bytes: int  # with which the memory's bandwidth is measured

    def decoder(
        self, kernels: Kernels, weights: type[RandomWeights] = RandomWeights, layers: int | None = None
    ) -> Decoder:
        spec = replace(self.spec, layers=self.spec.layers[:layers])
        return synthetic.random_decoder(kernels, spec, 2 * self.prompt, torch.bfloat16, weights)


FULL = Scale(
    spec=synthetic.QWEN3_8B,
    vocabulary=synthetic.QWEN3_TOKENS,
    settings=Settings(),
    ragged_trial=TrialShape.ragged(0, rows=300, context=1500),
    full_size_trial=synthetic.QWEN3_TRIAL,
    small_models=GPU_MODELS,
    sequences=64,
    context=1024,
    step_sequences=(1, 64, 256),
    requests=512,
    prompt=4096,
    reply=40,
    matmul_rows=(1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096),
    uncached_bytes=180 << 20,
    copy_bytes=1 << 30,
)
TOY = Scale(
    spec=synthetic.TOY,
    vocabulary=127,
    settings=Settings(max_slots=2, kv_cache_tokens=256),  # each slot is one more graph to warm up
    ragged_trial=TrialShape.ragged(3, rows=4, context=20),
    full_size_trial=TrialShape(
        rows=2, width=32, outputs=32, heads=2, kv_heads=1, head_size=16, context=4, vocabulary=32
    ),
    small_models={"toy": (synthetic.TOY, torch.bfloat16)},
    sequences=1,
    context=8,
    step_sequences=(1,),
    requests=1,
    prompt=8,
    reply=2,
    matmul_rows=(3,),
    uncached_bytes=0,
    copy_bytes=1000,
)
