"""Runs one part of the report, and prints its tables: `python -m benchmarks.gpu.parts NAME`."""

import platform
import sys
from collections.abc import Callable
from functools import partial

import torch
import triton

from benchmarks.gpu import checks, engine, peers, stress, tiles
from benchmarks.gpu.scale import FULL, TOY, Scale
from benchmarks.gpu.tables import print_table
from benchmarks.gpu.timing import bandwidth
from harness.model_kinds import KINDS
from sameseed.kernels.gpu import TritonKernels


def machine(kernels: TritonKernels, scale: Scale) -> None:
    facts = {
        "Card": torch.cuda.get_device_name() if kernels.device.type == "cuda" else "none",
        "Arithmetic": kernels.arithmetic,
        "Software": f"Python {platform.python_version()}, torch {torch.__version__}",
        "Copy, bytes read and written": f"{bandwidth(kernels, scale) / 1e9:,.0f} GB/s",
    }
    print_table(["", ""], facts.items())


PARTS: dict[str, Callable[[TritonKernels, Scale], None]] = {
    "machine": machine,
    "kernels float32": partial(checks.kernels_match, dtype=torch.float32),
    "kernels float16": partial(checks.kernels_match, dtype=torch.float16),
    "kernels bfloat16": partial(checks.kernels_match, dtype=torch.bfloat16),
    "kernels full size": partial(checks.kernels_match, dtype=torch.bfloat16, full_size=True),
    "promise": checks.promise_holds,
    "promise 4-bit": checks.promise_holds_in_four_bits,
    **{f"promise {name}": partial(checks.promise_holds_for, kind=kind) for name, kind in KINDS.items()},
    "stress": stress.replay_under_stress,
    "released bits": checks.bits_are_the_released,
    "tiles": tiles.sweep,
    "peers": peers.compare,
    "engine": engine.measure,
    "engine 4-bit": engine.measure_four_bit,
}


def main(part: str) -> None:
    toy = triton.knobs.runtime.interpret
    if not toy and not torch.cuda.is_available():
        raise SystemExit("This needs a GPU, and torch finds none.")
    torch.manual_seed(0)
    PARTS[part](TritonKernels("cpu" if toy else "cuda"), TOY if toy else FULL)


if __name__ == "__main__":
    main(sys.argv[1])
