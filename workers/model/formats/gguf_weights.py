"""A GGUF file's tensors, under transformers' names and with the converter's changes undone."""

import math
import re
from dataclasses import replace
from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor

from sameseed.core.checkpoint.gguf.architectures import ARCHITECTURES
from sameseed.core.checkpoint.gguf.checkpoint import GgufCheckpoint
from sameseed.core.checkpoint.gguf.config import keys_of
from sameseed.core.checkpoint.gguf.tensors import separate_tensors
from sameseed.core.errors import SetupError
from sameseed.kernels.quantized import Weight
from sameseed.workers.model.formats.gguf_blocks import read_blocks
from sameseed.workers.model.formats.gguf_names import StoredNames
from sameseed.workers.model.spec import LayerSpec, ModelSpec, Rope

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The converter widens these to F32, so they do not tell the model's type.
_WIDENED = re.compile(r"\.(ffn_gate_inp|ffn_gate_inp_shexp|ssm_conv1d)\.weight$|\.bias$")
# They divide RoPE's frequencies, and are all that is kept of Llama 3's, Gemma 4's and Phi's RoPE scaling.
_DIVISORS, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_STANDS_STILL = 1e29  # a divisor above it stands for a frequency of 0


class GgufWeights:
    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._path, self._architecture = checkpoint.path, ARCHITECTURES[checkpoint.architecture]
        self._keys = keys_of(checkpoint.parts.header, self._path)
        self._tensors = separate_tensors(checkpoint.parts.header, self._architecture, self._keys)
        self._left = self._tensors.keys() - {_DIVISORS, _SHORT, _LONG}
        self._names = StoredNames(checkpoint.architecture, self._keys.layers)
        types = {
            tensor.type
            for name, tensor in self._tensors.items()
            if len(tensor.shape) > 1 and not _WIDENED.search(name)
        }
        dense = [_DENSE[name] for name in types & _DENSE.keys()]
        self.dtype = reduce(torch.promote_types, dense) if dense else torch.bfloat16
        self.integer_coded = bool(types - _DENSE.keys())

    def take(self, name: str, *shape: int) -> Weight:
        stored = self._names.of(name)
        if stored not in self._left:
            raise SetupError(f"{self._path} lacks the tensor {stored}")
        self._left.remove(stored)
        if name.endswith(".A_log"):
            return self._positive(stored, shape, sign=-1).double().log()
        if self._architecture.transposed and stored.startswith("blk.") and len(shape) == 2:
            weight = self._read(stored, shape[::-1])
            return weight.T if isinstance(weight, Tensor) else weight
        return self._read(stored, shape)

    def holds(self, name: str) -> bool:
        return self._names.of(name) in self._left

    def check_all_taken(self) -> None:
        if self._left:
            raise SetupError(
                f"{self._path}: its keys have no place for {len(self._left)} tensors, "
                f"such as {min(self._left)!r}"
            )

    def completed(self, spec: ModelSpec, context: int | None) -> ModelSpec:
        """`spec`, with what the converter changed in the tensors, or moved there from the config."""
        longrope = bool(self._tensors.keys() & {_SHORT, _LONG}) or self._keys.rope_scale != 1
        is_long = (context or 0) > (self._keys.scaling.original_context_length or self._keys.context)
        divisors = (_LONG if is_long else _SHORT) if longrope else _DIVISORS

        @cache
        def completed_layer(layer: LayerSpec) -> LayerSpec:
            if layer.delta and self._architecture.alternating_values:
                return replace(layer, delta=replace(layer.delta, alternating=True))
            # Gemma 4's divisors are for its full layers alone.
            if layer.rope and (longrope or (_DIVISORS in self._tensors and not layer.window)):
                return replace(layer, rope=self._divided(layer.rope, divisors))
            return layer

        offset = 0.0 if self._architecture.offset_norms else spec.norm_offset
        return replace(spec, norm_offset=offset, layers=tuple(map(completed_layer, spec.layers)))

    def _divided(self, rope: Rope, name: str) -> Rope:
        divisors = self._positive(name, (len(rope.frequencies),))
        frequencies = (torch.tensor(rope.frequencies) / divisors).where(divisors < _STANDS_STILL, 0)
        return replace(
            rope, frequencies=tuple(frequencies.tolist()), scale=rope.scale * self._keys.rope_scale
        )

    def _positive(self, name: str, shape: tuple[int, ...], sign: int = 1) -> Tensor:
        """A vector, times `sign`."""
        if name not in self._tensors:
            raise SetupError(f"{self._path} lacks the tensor {name}")
        values = self._read(name, shape)
        if not isinstance(values, Tensor) or not (sign * values > 0).all():
            raise SetupError(
                f"{self._path}: {name} must hold {'positive' if sign > 0 else 'negative'} numbers"
            )
        return sign * values

    def _read(self, name: str, shape: tuple[int, ...]) -> Weight:
        tensor = self._tensors[name]
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise SetupError(f"{tensor.path}: {name} has the shape {tensor.shape}; its keys say {shape}")
        try:
            data = np.fromfile(tensor.path, np.uint8, tensor.size, offset=tensor.start)
        except OSError as error:
            raise SetupError(f"cannot read {tensor.path}: {error.strerror}") from error
        if len(data) < tensor.size:
            raise SetupError(f"cannot read {tensor.path}: it was cut short after its header was read")
        if self._architecture.paired_rotary and (".attn_q." in name or ".attn_k." in name):
            by_pair = data.reshape(-1, self._keys.head_size // 2, 2, tensor.size // shape[0])
            data = by_pair.swapaxes(1, 2).flatten()
        if tensor.type in _DENSE:
            return torch.from_numpy(data).view(_DENSE[tensor.type]).view(shape)
        matrix = read_blocks(tensor.type, data, math.prod(shape[:-1]), shape[-1])
        if not all(grid.values.isfinite().all() for grid in matrix.coding.grids):
            raise SetupError(f"{tensor.path}: {name} is damaged: some of its scales are not finite")
        return matrix if len(shape) > 1 else matrix.dequantized()[0]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """llama.cpp's tools drop some dimensions of length 1."""
    return [length for length in shape if length != 1]
