"""A GGUF file's tensors, under transformers' names and with the converter's changes undone."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

from sameseed.core.checkpoint.gguf.architectures import ARCHITECTURES
from sameseed.core.checkpoint.gguf.checkpoint import GgufCheckpoint
from sameseed.core.errors import SetupError
from sameseed.kernels.quantized import Weight
from sameseed.workers.model.formats.gguf_blocks import read_blocks
from sameseed.workers.model.spec import ModelSpec

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROPE_DIVISORS = "rope_freqs.weight"  # all that the converter keeps of Llama 3's RoPE scaling
_PREFIXES = ("model.", "transformer.", "")  # which the loader's names lack
_ARCHITECTURE_IDS = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}


class GgufWeights:
    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._path, self._config = checkpoint.path, checkpoint.config
        self._architecture = ARCHITECTURES[checkpoint.architecture]
        header = checkpoint.parts.header
        self._tensors = header.tensors
        self._left = header.tensors.keys() - {_ROPE_DIVISORS}
        layers = header.keys[f"{checkpoint.architecture}.block_count"]
        self._names = get_tensor_name_map(_ARCHITECTURE_IDS[checkpoint.architecture], layers)
        types = {tensor.type for tensor in header.tensors.values() if len(tensor.shape) > 1}
        dense = [_DENSE[name] for name in types & _DENSE.keys()]
        self.dtype = reduce(torch.promote_types, dense) if dense else torch.bfloat16
        self.integer_coded = bool(types - _DENSE.keys())

    def take(self, name: str, *shape: int) -> Weight:
        stored = self._stored_name(name)
        if stored not in self._left:
            raise SetupError(f"{self._path} lacks the tensor {stored}")
        self._left.remove(stored)
        if self._architecture.transposed and stored.startswith("blk.") and len(shape) == 2:
            weight = self._read(stored, shape[::-1])
            return weight.T if isinstance(weight, torch.Tensor) else weight
        return self._read(stored, shape)

    def holds(self, name: str) -> bool:
        return self._stored_name(name) in self._left

    def check_all_taken(self) -> None:
        if self._left:
            raise SetupError(
                f"{self._path}: its keys have no place for {len(self._left)} tensors, "
                f"such as {min(self._left)!r}"
            )

    def completed(self, spec: ModelSpec) -> ModelSpec:
        """`spec`, with what the converter moved from the config into tensors."""
        if self._architecture.offset_norms:
            spec = replace(spec, norm_offset=0.0)
        if _ROPE_DIVISORS not in self._tensors:
            return spec
        divisors = self._read(_ROPE_DIVISORS, (spec.head_size // 2,))
        if not isinstance(divisors, torch.Tensor) or not (divisors > 0).all():
            raise SetupError(f"{self._path}: {_ROPE_DIVISORS} must hold positive numbers")
        divided = {
            rope: replace(rope, frequencies=tuple((torch.tensor(rope.frequencies) / divisors).tolist()))
            for rope in {layer.rope for layer in spec.layers}
            if rope
        }
        layers = (replace(layer, rope=layer.rope and divided[layer.rope]) for layer in spec.layers)
        return replace(spec, layers=tuple(layers))

    def _stored_name(self, name: str) -> str:
        found = (self._names.get_name(prefix + name, (".weight", ".bias")) for prefix in _PREFIXES)
        return next(filter(None, found), name)

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise SetupError(f"{tensor.path}: {name} has the shape {tensor.shape}; its keys say {shape}")
        try:
            data = np.fromfile(tensor.path, np.uint8, tensor.size, offset=tensor.start)
        except OSError as error:
            raise SetupError(f"cannot read {tensor.path}: {error.strerror}") from error
        if len(data) < tensor.size:
            raise SetupError(f"cannot read {tensor.path}: it was cut short after its header was read")
        if self._architecture.paired_rotary and (".attn_q." in name or ".attn_k." in name):
            by_pair = data.reshape(-1, self._config["head_dim"] // 2, 2, tensor.size // shape[0])
            data = by_pair.swapaxes(1, 2).flatten()
        if tensor.type in _DENSE:
            return torch.from_numpy(data).view(_DENSE[tensor.type]).view(shape)
        matrix = read_blocks(tensor.type, data, math.prod(shape[:-1]), shape[-1])
        if not all(grid.values.isfinite().all() for grid in matrix.coding.grids):
            raise SetupError(f"{tensor.path}: {name} is damaged: some of its scales are not finite")
        return matrix if len(shape) > 1 else matrix.dequantized()[0]
