"""The tensors of safetensors files, dense or quantized."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sameseed.core.checkpoint.files import CONFIG, WEIGHT_INDEX, WEIGHTS, unreadable
from sameseed.core.checkpoint.quantization import Scheme
from sameseed.core.errors import SetupError
from sameseed.kernels.quantized import Quantized, Weight
from sameseed.workers.model.formats.layouts import read_matrix, read_stack
from sameseed.workers.model.formats.names import usual_name
from sameseed.workers.model.formats.stored import StoredMatrix
from sameseed.workers.model.weights import is_transposed

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_INTEGERS = ("I8", "U8", "I32")
# What other servers need to quantize activations and KV pages. The weights decode without it.
_ACTIVATIONS = re.compile(r"\.(input|input_global|output|activation|[qkv]|kv|prob)_(scale|zero_point)$")
# The fields of config.json that decide whether a weight exists and what shape it has. The first match counts.
_DECIDED_BY = {
    r"^(embed_tokens|lm_head)": "vocab_size, hidden_size, tie_word_embeddings",
    r"^layers.*_proj\.bias": "attention_bias, mlp_bias",
    r"^layers.*\.mlp\.(experts|gate)\.": "num_experts or num_local_experts, and the experts' width",
    r"^layers.*\.linear_attn\.": "layer_types, and the fields that begin with linear_",
    r"^layers.*\.mlp\.": "num_hidden_layers, intermediate_size",
    r"^layers.*\.self_attn\.": "num_hidden_layers, num_attention_heads, num_key_value_heads, head_dim",
    r"^layers": "model_type, num_hidden_layers",
    r"^w[tp]e": "vocab_size, n_positions, n_embd",
    r"^h\.": "n_layer, n_inner",
    r"": "model_type, architectures",
}


class _Entry(NamedTuple):
    path: Path
    name: str  # as the file has it
    dtype: str
    dimensions: int
    given: Tensor | None = None  # in place of a file's

    def read(self) -> Tensor:
        if self.given is not None:
            return self.given
        # A mapping for each tensor, so that the file's pages leave memory as the packed copy grows.
        with _opened(self.path) as file:
            tensor: Tensor = file.get_tensor(self.name)
        return tensor


class SafetensorsWeights:
    """Tensors are taken by their `usual_name`."""

    def __init__(
        self,
        files: list[Path],
        schemes: Sequence[Scheme] = (),
        replacements: Mapping[str, Tensor | None] = {},
    ) -> None:
        is_indexed = any(path.name != WEIGHTS for path in files)
        self._searched = f"the files of weight_map in {WEIGHT_INDEX}" if is_indexed else WEIGHTS
        self._schemes = schemes
        self._left = {name: entry for path in files for name, entry in _entries(path)}
        for name, tensor in replacements.items():
            if tensor is None:
                self._left.pop(name, None)
            else:
                self._left[name] = _Entry(Path("the update"), name, _NAMES[tensor.dtype], tensor.ndim, tensor)
        if schemes:
            self._left = {name: entry for name, entry in self._left.items() if not _ACTIVATIONS.search(name)}

        # A matrix is quantized if any of its tensors is not of a plain type. These are its parts.
        self._quantized: dict[str, dict[str, _Entry]] = {}
        for name, entry in self._left.items():
            if entry.dtype not in _DTYPES:
                if not schemes:
                    raise _unsupported_type(entry, f", and {CONFIG} has no quantization_config")
                self._quantized[name.rpartition(".")[0]] = {}
        for name in list(self._left):
            matrix, _, part = name.rpartition(".")
            if matrix in self._quantized and part != "bias":
                self._quantized[matrix][part] = self._left.pop(name)
        self._spare_biases = {f"{matrix}.bias" for matrix in self._quantized}

        dense = {entry.dtype for entry in self._left.values() if entry.dimensions == 2} & _DTYPES.keys()
        self.dtype = reduce(torch.promote_types, map(_DTYPES.__getitem__, dense or {"F32"}))
        self.integer_coded = any(
            entry.dtype in _INTEGERS for parts in self._quantized.values() for entry in parts.values()
        )

    def take(self, name: str, *shape: int) -> Weight:
        if parts := self._quantized.pop(name.removesuffix(".weight"), None):
            return self._read_quantized(name, parts, shape)
        if name not in self._left:
            raise _mismatch(name, f"the model's weights lack {name}, which is not in {self._searched}")
        entry = self._left.pop(name)
        if entry.dtype not in _DTYPES:
            raise _unsupported_type(entry)
        tensor = entry.read()
        if tensor.shape != shape:
            problem = f"{entry.name} in {entry.path.name} has the shape {tuple(tensor.shape)}"
            raise _mismatch(name, f"{problem}; the config says {shape}")
        return tensor

    def holds(self, name: str) -> bool:
        return name in self._left or name.removesuffix(".weight") in self._quantized

    def check_all_taken(self) -> None:
        # AutoGPTQ gave a bias of zeros to every matrix that had none.
        spare = self._spare_biases & self._left.keys()
        zeros = {name for name in spare if not self._left[name].read().float().any()}
        if left := (self._left.keys() - zeros) | self._quantized.keys():
            name = min(left)
            raise _mismatch(name, f"the config has no place for {len(left)} weights, such as {name}")

    def _read_quantized(self, name: str, parts: dict[str, _Entry], shape: tuple[int, ...]) -> Weight:
        first = next(entry for entry in parts.values() if entry.dtype not in _DTYPES)
        if len(shape) == 1:
            raise _unsupported_type(first)
        tensors = {part: entry.read() for part, entry in parts.items()}
        try:
            if len(shape) == 3:
                return read_stack(StoredMatrix(tensors, *shape[1:]), shape[0], self._schemes)
            outputs, inputs = reversed(shape) if is_transposed(name) else shape
            return read_matrix(StoredMatrix(tensors, outputs, inputs), self._schemes)
        except ValueError as error:
            raise SetupError(f"{first.path}: the quantized matrix {name}: {error}") from None


class GptOssWeights(SafetensorsWeights):
    """Its stacks have the gate's outputs between the others, and are transposed unless quantized."""

    def take(self, name: str, *shape: int) -> Weight:
        if len(shape) == 3 and name in self._left:
            stack = super().take(name, shape[0], shape[2], shape[1])
            weight = stack.mT if isinstance(stack, Tensor) else stack
        else:
            weight = super().take(name, *shape)
        if ".experts.gate_up_proj." not in name:
            return weight
        gate_first = torch.arange(shape[0] * shape[1]).view(shape[0], -1, 2).mT.flatten()
        if isinstance(weight, Quantized):
            return weight.rows(gate_first)
        return weight[:, gate_first[: shape[1]]]


def _entries(path: Path) -> Iterator[tuple[str, _Entry]]:
    with _opened(path) as file:
        for stored in file.keys():  # noqa: SIM118 (not a dict)
            if name := usual_name(stored):
                part = file.get_slice(stored)
                yield name, _Entry(path, stored, part.get_dtype(), len(part.get_shape()))


def _unsupported_type(entry: _Entry, remark: str = "") -> SetupError:
    return SetupError(f"{entry.path}: the weight {entry.name} has the unsupported type {entry.dtype}{remark}")


def _mismatch(weight: str, problem: str) -> SetupError:
    fields = next(fields for pattern, fields in _DECIDED_BY.items() if re.match(pattern, weight))
    return SetupError(f"{problem}. See {CONFIG}: {fields}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise unreadable(path, error) from error
