"""The report's sizes: those of an 8B model, or toy ones that the interpreter gets through."""

from dataclasses import dataclass, replace

import torch

from harness import synthetic
from harness.pinned import GPU_MODELS
from sameseed.kernels.interface import Kernels
from sameseed.workers.check.trial import TrialShape
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Scale:
    spec: ModelSpec
    vocabulary: int
    trial_shapes: tuple[TrialShape, ...]
    small_models: dict[str, tuple[ModelSpec, torch.dtype]]
    sequences: int  # of the decoding step that the targets are about
    context: int  # of each of them
    prompt: int
    reply: int
    matmul_rows: tuple[int, ...]
    copy_bytes: int  # with which the memory's bandwidth is measured

    def decoder(self, kernels: Kernels, layers: int | None = None) -> Decoder:
        spec = replace(self.spec, layers=self.spec.layers[:layers])
        return synthetic.random_decoder(kernels, spec, 2 * self.prompt, torch.bfloat16)


FULL = Scale(
    spec=synthetic.QWEN3_8B,
    vocabulary=synthetic.QWEN3_TOKENS,
    trial_shapes=(TrialShape.ragged(0, rows=300, context=1500), synthetic.QWEN3_TRIAL),
    small_models=GPU_MODELS,
    sequences=64,
    context=1024,
    prompt=4096,
    reply=40,
    matmul_rows=(1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096),
    copy_bytes=1 << 30,
)
TOY = Scale(
    spec=synthetic.TOY,
    vocabulary=127,
    trial_shapes=(TrialShape.ragged(3, rows=4, context=20),),
    small_models={"toy": (synthetic.TOY, torch.bfloat16)},
    sequences=1,
    context=8,
    prompt=32,
    reply=2,
    matmul_rows=(3,),
    copy_bytes=1000,
)
