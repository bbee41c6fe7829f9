"""Loads other weights into a decoder a layer at a time, so that two whole models are never in memory."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import SetupError
from sameseed.kernels.quantized import Weight
from sameseed.workers import machine
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.formats import StoredWeights, open_weights
from sameseed.workers.model.loader import load_ends, load_layer
from sameseed.workers.model.quantizing import BITS, QuantizingWeights
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.weights import Weights

_IN_A_LAYER = re.compile(r"(?:layers|h)\.(\d+)\.")


@dataclass(frozen=True, kw_only=True)
class Reload:
    """A plain value, so that every shard can be sent it."""

    checkpoint: Checkpoint
    replacements: dict[str, Tensor | None]  # by usual name, in place of the checkpoint's. None removes one.
    changed: Collection[str] | None  # the names that differ from what is loaded; None for all
    quantize: str | None
    dtype: torch.dtype
    context: int

    def rehearse(self, decoder: Decoder) -> None:
        """Load each part and drop it, so that any fault is found while the decoder is whole."""
        stored = open_weights(self.checkpoint, self.replacements)
        reader, parts = self._reader(_Finite(stored), decoder), self._parts(decoder)
        try:
            for index in parts:
                load_ends(reader) if index is None else load_layer(reader, index)
        except torch.OutOfMemoryError:
            raise SetupError(
                "the GPU has no room to load a part of the weights: lower kv_cache_tokens"
            ) from None
        if self.changed is None:
            stored.check_all_taken()
        elif unknown := sorted(filter(stored.holds, self.changed)):
            raise SetupError(
                f"the model has no place for {len(unknown)} of the tensors, such as {unknown[0]}"
            )

    def perform(self, decoder: Decoder) -> Decoder:
        """It takes over the given decoder's list of layers."""
        reader = self._reader(open_weights(self.checkpoint, self.replacements), decoder)
        for index in self._parts(decoder):
            if index is None:
                decoder = replace(decoder, **load_ends(reader)._asdict())
            else:
                decoder.layers[index] = load_layer(reader, index)
        machine.return_freed_memory()
        return replace(decoder, dtype=self.dtype)

    def _parts(self, decoder: Decoder) -> list[int | None]:
        """The layers to load, with None for all that lies outside them."""
        everything = [
            *range(len(decoder.layers)),
            None,
        ]  # the old ends are freed only on return, so come last
        if self.changed is None or self.dtype != decoder.dtype:
            return everything
        touched = {int(match[1]) if (match := _IN_A_LAYER.match(name)) else None for name in self.changed}
        return [index for index in everything if index in touched]

    def _reader(self, source: Weights, decoder: Decoder) -> Reader:
        weights = QuantizingWeights(source, BITS[self.quantize]) if self.quantize else source
        return Reader(decoder.spec, weights, decoder.kernels, self.context, self.dtype, decoder.shard)


class _Finite:
    """A training run that has diverged must not replace weights that work."""

    def __init__(self, source: StoredWeights) -> None:
        self._source, self.dtype = source, source.dtype

    def take(self, name: str, *shape: int) -> Weight:
        weight = self._source.take(name, *shape)
        if isinstance(weight, Tensor) and not weight.isfinite().all():
            raise SetupError(f"{name} has values that are not finite")
        return weight

    def holds(self, name: str) -> bool:
        return self._source.holds(name)
