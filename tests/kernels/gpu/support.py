"""Small models, and a way to launch kernels at a card that is not there."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from harness.synthetic import QWEN3_8B
from sameseed.kernels.quantized import Coding, Grid, Quantized
from sameseed.workers.model.loader import load_decoder


class ShapesOnly:
    dtype = torch.bfloat16

    def take(self, name, *shape):
        return torch.empty(shape, device="meta")

    def holds(self, name):
        return False


class FourBitShapes(ShapesOnly):
    def __init__(self, reordered=False):
        self.reordered = reordered

    def take(self, name, *shape):
        if len(shape) != 2:
            return super().take(name, *shape)
        scale = Grid(torch.empty(shape[0], -(-shape[1] // 32), dtype=torch.float16, device="meta"), 32)
        order = torch.arange(shape[1], dtype=torch.int32) if self.reordered else None
        coding = Coding(table=tuple(range(-8, 8)), scale=(scale,), order=order)
        return Quantized(torch.empty(shape, dtype=torch.uint8, device="meta"), coding)


def without_weights(kernels, spec, weights=None, **options):
    """A layer's scale is read by the host, and so cannot do without a value."""
    spec = replace(spec, tied=True, layer_scales=False)
    return load_decoder(spec, weights or ShapesOnly(), kernels, context=16, **options)


def qwen_without_weights(kernels, layers, weights=None, **changes):
    return without_weights(kernels, replace(QWEN3_8B, layers=QWEN3_8B.layers[:layers], **changes), weights)


def failures(findings):
    return [str(finding) for finding in findings if not finding.holds]


@contextmanager
def absent_card(capability):
    """Launches go through Triton's own specialisation and compiler, and stop short of running.

    Yields the compiled kernels by their hashes.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    compiled, run = {}, JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        if kernel := run(function, *arguments, warmup=True, **options):
            compiled[kernel.hash] = kernel

    card = mock.Mock()
    card.get_current_device.return_value = f"absent sm_{capability}"  # Triton keeps a cache for each device
    card.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with mock.patch.object(driver, "_active", card), mock.patch.object(JITFunction, "run", compile_only):
        yield compiled
