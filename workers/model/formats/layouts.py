"""Reads a quantized matrix of a safetensors file, in whichever of the config's schemes it has."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sameseed.core.checkpoint.quantization import Layout, Scheme
from sameseed.kernels.quantized import Quantized, Weight, format_of, stacked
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


def read_stack(stack: StoredMatrix, experts: int, schemes: Sequence[Scheme]) -> Weight:
    """Tensors that have a first dimension of experts, as one matrix. `stack` has the sizes of one expert."""
    if "blocks" in stack.parts:
        return read_matrix(floats.mxfp4_experts(stack, experts), schemes)
    if any(tensor.shape[:1] != (experts,) for tensor in stack.parts.values()):
        raise ValueError(f"its tensors do not all hold the config's {experts} experts")
    each = ({name: tensor[expert] for name, tensor in stack.parts.items()} for expert in range(experts))
    matrices = [read_matrix(replace(stack, parts=parts), schemes) for parts in each]
    if any(format_of(matrix) != format_of(matrices[0]) for matrix in matrices):
        raise ValueError("its experts are quantized in different ways")
    return stacked(matrices)
