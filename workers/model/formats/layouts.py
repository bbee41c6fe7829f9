"""Reads a quantized matrix of a safetensors file, in whichever of the config's schemes it has."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sameseed.core.checkpoint.quantization import Layout, Scheme
from sameseed.kernels.quantized import Quantized
from sameseed.workers.model.formats import floats, integers
from sameseed.workers.model.formats.stored import MisfitError, StoredMatrix

_READERS: dict[Layout, Callable[[StoredMatrix, Scheme], Quantized]] = {
    "packed": integers.read_packed,
    "int8": integers.read_int8,
    "awq": integers.read_awq,
    "gptq": integers.read_gptq,
    "gptq_v2": integers.read_gptq,
    "fp8": floats.read_fp8,
    "nvfp4": floats.read_nvfp4,
    "modelopt_nvfp4": floats.read_modelopt_nvfp4,
    "mxfp4": floats.read_mxfp4,
}


def read_matrix(stored: StoredMatrix, schemes: Sequence[Scheme]) -> Quantized:
    """Raises a ValueError that says what is wrong with the tensors.

    Their types and shapes pick the scheme. The config's own patterns would need the names and classes that
    the modules had in the program that wrote it.
    """
    problems = []
    for scheme in schemes:
        attempt = replace(stored, parts=dict(stored.parts))
        try:
            matrix = _READERS[scheme.layout](attempt, scheme)
        except MisfitError as error:
            problems.append(str(error))
            continue
        if not attempt.parts:
            return matrix
        problems.append(f"its scheme has no place for {min(attempt.parts)}")
    raise ValueError(". Or else ".join(list(dict.fromkeys(problems))[:3]))
