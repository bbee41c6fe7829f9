"""Which kernel set runs a model, and in which arithmetic."""

import torch

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.kernels.interface import Kernels
from sameseed.kernels.rounding import Rounding
from sameseed.workers import machine
from sameseed.workers.model.decoder import Decoder


def choose_kernels(settings: Settings, integer_coded: bool = False) -> Kernels:
    """`integer_coded` is whether any of the model's matrices is quantized to integers."""
    device = choose_device(settings)
    if device == "cpu" and settings.kernels != "triton":
        from sameseed.kernels.cpu import NumbaKernels

        threads = max(1, (settings.threads or machine.cores()) // settings.tensor_parallel_size)
        return NumbaKernels(threads, _rounding(settings, integer_coded))
    if settings.threads is not None:
        raise SetupError("threads is a setting of the numba kernels, and the triton kernels are in use")
    if settings.activations not in ("auto", settings.dtype):
        raise SetupError(
            f"activations is {settings.activations}, but the triton kernels always compute in the type that"
            " dtype names: leave activations as auto"
        )
    return _triton_kernels(device)


def choose_device(settings: Settings) -> str:
    gpu_wanted = settings.device != "cpu" and settings.kernels != "numba"
    device = "cuda" if gpu_wanted and torch.cuda.is_available() else "cpu"
    if settings.device == "cuda" and device != "cuda":
        cause = "the numba kernels run on the CPU" if settings.kernels == "numba" else "torch finds no GPU"
        raise SetupError(f"device is cuda, but {cause}")
    return device


def _rounding(settings: Settings, integer_coded: bool) -> Rounding:
    if settings.activations == "auto":
        return "int8" if integer_coded else "float32"
    if settings.activations == "int8" and not integer_coded:
        raise SetupError(
            "activations is int8, but no weight is quantized to integers: for an unquantized model, set"
            " quantize too"
        )
    return settings.activations


def _triton_kernels(device: str) -> Kernels:
    try:
        from sameseed.kernels.gpu import TritonKernels
    except ImportError as error:
        raise SetupError("the triton kernels need Triton, which is not installed") from error
    try:
        return TritonKernels(device)
    except ValueError as error:
        raise SetupError(str(error)) from error


def faster_arithmetic(settings: Settings, decoder: Decoder) -> str | None:
    """A line that names the settings under which this processor would be faster, if the user chose none."""
    if not decoder.kernels.arithmetic.startswith("numba") or settings.activations != "auto":
        return None
    from sameseed.kernels.cpu.jit.processor import BFLOAT16_DOT, BYTE_DOT

    unquantized = not any(matrix.coding for matrix in decoder.layer_matrices)
    gains = {
        "`activations: bfloat16`": BFLOAT16_DOT and decoder.kernels.rounding == "float32",
        "`quantize: int8`": BYTE_DOT and unquantized,
    }
    choices = " or ".join(setting for setting, gain in gains.items() if gain)
    return f"This processor would be faster with {choices}, at a small cost in accuracy." if choices else None
