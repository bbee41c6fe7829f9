"""Replies of models whose weights are the same on every machine, for pinning a kernel set's bits."""

import hashlib
import math
from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from sameseed.core.messages import Request, Sampling
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Watermark
from sameseed.kernels.quantized import Coding, Grid, Quantized, Weight
from sameseed.workers.engine import Engine
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.spec import LayerSpec, ModelSpec, Rope
from sameseed.workers.scheduling.sizes import Sizes


class HashedWeights:
    """The same under every version of torch."""

    dtype = torch.float32

    def __init__(self, matrix_divisor: int = 256) -> None:
        self._matrix_divisor = matrix_divisor

    def take(self, name: str, *shape: int) -> Tensor:
        noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(math.prod(shape)), np.int8)
        return torch.from_numpy(noise / np.float32(self._matrix_divisor if len(shape) == 2 else 64)).view(
            shape
        )

    def holds(self, name: str) -> bool:
        return False


class HashedCodes(HashedWeights):
    """Quantized, and as in real files, in other forms for the queries, the keys and the values."""

    def take(self, name: str, *shape: int) -> Weight:
        if len(shape) == 1:
            return super().take(name, *shape)
        noise, (outputs, inputs) = (super().take(name, *shape) * self._matrix_divisor).to(torch.int8), shape

        def grid(span: int, size: float) -> tuple[Grid]:
            values = HashedWeights().take(f"{name} {size}", outputs, -(-inputs // span))
            return (Grid((values * size).half(), span),)

        nibbles = noise.view(torch.uint8) % 16
        if "q_proj" in name:
            return Quantized(
                nibbles, Coding(table=tuple(range(16)), scale=grid(32, 0.1), offset=grid(32, 0.7))
            )
        if "k_proj" in name:
            return Quantized(
                nibbles, Coding(table=tuple(range(-120, 121, 16)), scale=grid(16, 1) + grid(64, 0.05))
            )
        if "v_proj" in name:
            return Quantized((noise / 8).to(torch.float8_e4m3fn), Coding(scale=grid(128, 0.1)))
        return Quantized(noise, Coding(scale=grid(32, 0.015)))


def _layer(head_size: int, window: int = 0) -> LayerSpec:
    return LayerSpec(Rope(tuple(1 / (1 + pair**2) for pair in range(head_size // 2))), window)


_QWEN_LIKE = ModelSpec(
    logits=20_000,
    width=1024,
    mlp_width=3072,
    heads=8,
    kv_heads=2,
    head_size=128,
    layers=(_layer(128),) * 2,
    norm_eps=1e-6,
    attention_scale=0.1,
    head_norms=True,
)
_GEMMA_LIKE = replace(
    _QWEN_LIKE,
    heads=4,
    head_size=256,
    layers=(_layer(256, 700), _layer(256)),
    attention_cap=20.0,
    logit_cap=9.0,
)
_GPT2_LIKE = replace(
    _QWEN_LIKE,
    style="gpt2",
    logits=5003,
    width=320,
    mlp_width=1001,
    heads=5,
    kv_heads=5,
    head_size=64,
    layers=(LayerSpec(),) * 2,
    head_norms=False,
    learned_positions=4400,
    activation="gelu_tanh",
)
GPU_MODELS = {
    "qwen-like bfloat16": (_QWEN_LIKE, torch.bfloat16),
    "gemma-like bfloat16": (_GEMMA_LIKE, torch.bfloat16),
    "gpt2-like float16": (_GPT2_LIKE, torch.float16),
    "gpt2-like float32": (_GPT2_LIKE, torch.float32),
}
# By arithmetic, what `gpu_digest` gave on the first release that had it. Add lines, and never edit one.
GPU_DIGESTS = {
    "gpu-1 triton-3.6.0 sm_90": {
        "qwen-like bfloat16": "fbebaf7418dccd4b",
        "gemma-like bfloat16": "889f96a679fc0ef7",
        "gpt2-like float16": "03a782b2c5aa9763",
        "gpt2-like float32": "e52d5bb4f6d58652",
    },
}


def gpu_digest(
    kernels: Kernels, spec: ModelSpec, dtype: torch.dtype, longest_prompt: int, longest_reply: int
) -> str:
    """A hash of the tokens and logprobs of long and short prompts, under each kind of truncation."""
    context = longest_prompt + longest_reply
    engine = Engine(
        load_decoder(spec, HashedWeights(2048), kernels, context, dtype),
        Vocabulary([b"a"] * spec.logits),
        Sizes(context=context, slots=8, pages=context, step_tokens=2048),
        Watermark((1, 2), 2**31, 4, False, 100, False),
    )
    samplings = [
        Sampling(),
        Sampling(top_p=0.9),
        Sampling(top_p=0.3, temperature=9),
        Sampling(top_k=50, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3, watermarking=True),
        Sampling(top_k=3000, min_p=0.01),
        Sampling(temperature=0),
    ]
    requests = [
        Request(
            id=str(seed),
            prompt=tuple(range(seed, seed + 1 + (longest_prompt - 1) // 3**seed)),
            seed=seed,
            max_tokens=max(1, longest_reply - 5 * seed),
            sampling=sampling,
            logprobs=3,
        )
        for seed, sampling in enumerate(samplings)
    ]
    outputs = engine.complete(requests)
    if failures := [output.failure for output in outputs if output.failure]:
        raise RuntimeError(failures[0].message)
    replies = msgspec.msgpack.encode([(output.tokens, output.logprobs) for output in outputs])
    return hashlib.sha256(replies).hexdigest()[:16]
