"""LoRA adapters on a decoder: which of its layers they may update, and their tables on the device."""

from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import TypeVar

import torch
from torch import Tensor

from sameseed.core.checkpoint.adapter import Adapter, Half, Update
from sameseed.core.errors import SetupError
from sameseed.kernels.operands import AdapterBlocks, LowRank
from sameseed.workers.model.blocks.base import Part
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.formats.names import usual_name
from sameseed.workers.model.linear import Linear, Origin

P = TypeVar("P", bound=Part)

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class AdapterTables:
    """Room for `count` adapters. `decoder` is the given one, with their updates in its linear layers."""

    def __init__(
        self, decoder: Decoder, count: int, max_rank: int, blocks: Callable[[int], AdapterBlocks]
    ) -> None:
        """`blocks` gives those of a step, by its number of tokens."""
        device, dtype = decoder.kernels.device, decoder.activation_dtype
        self._tables: list[tuple[Origin, LowRank]] = []

        def table_for(origin: Origin) -> LowRank:
            a, b = (
                torch.empty(count, max_rank, width, dtype=dtype, device=device)
                for width in (origin.inputs, len(origin.rows))
            )
            ranks, scales = (
                torch.zeros(count, dtype=kind, device=device) for kind in (torch.int32, torch.float32)
            )
            self._tables.append((origin, LowRank(a, b, ranks, scales)))
            return self._tables[-1][1]

        def adapted(linear: Linear) -> Linear:
            return replace(linear, updates=tuple(map(table_for, linear.origins)), blocks=blocks)

        self.decoder = replace(
            decoder,
            embeddings=[_with_linears(each, adapted) for each in decoder.embeddings],
            layers=[
                layer._replace(
                    mixer=_with_linears(layer.mixer, adapted),
                    feed_forwards=[_with_linears(each, adapted) for each in layer.feed_forwards],
                )
                for layer in decoder.layers
            ],
        )

    def load(self, row: int, adapter: Adapter) -> None:
        """It must have passed `check_fits`."""
        updates = _by_usual_name(adapter)
        for origin, table in self._tables:
            update = updates.get(origin.name)
            table.ranks[row] = rank = update.a.shape[0] if update else 0
            if update:
                table.scales[row] = update.scale
                table.a[row, :rank] = _tensor(update.a)
                table.b[row, :rank] = _tensor(update.b)[origin.rows].T


def adapter_bytes(decoder: Decoder, rank: int) -> int:
    widths = sum(origin.inputs + len(origin.rows) for origin in _origins(decoder))
    return widths * rank * decoder.activation_dtype.itemsize


def check_fits(adapter: Adapter, decoder: Decoder, max_rank: int) -> None:
    origins, updates = {origin.name: origin for origin in _origins(decoder)}, _by_usual_name(adapter)
    reordered = any(layer.delta and layer.delta.alternating for layer in decoder.spec.layers)
    if not updates:
        raise SetupError("the adapter updates no layer of the text model")
    for name, update in updates.items():
        (rank, inputs), (outputs, _) = update.a.shape, update.b.shape
        if not (origin := origins.get(name)):
            raise SetupError(
                f"the adapter updates {name}, which this model lacks or cannot adapt: "
                "the output head and single experts take no adapter"
            )
        if (outputs, inputs) != (origin.outputs, origin.inputs):
            raise SetupError(
                f"the adapter is for another base model: its {name} has {inputs} inputs and {outputs} "
                f"outputs, and this model's {origin.inputs} and {origin.outputs}"
            )
        if reordered and ".linear_attn." in name:
            raise SetupError(f"the adapter updates {name}, whose heads a GGUF file holds in another order")
        if rank > max_rank:
            raise SetupError(
                f"the adapter's {name} has rank {rank}, above the max_adapter_rank of {max_rank}"
            )
        if not all(
            _tensor(half).to(decoder.activation_dtype).isfinite().all() for half in (update.a, update.b)
        ):
            raise SetupError(f"the adapter's {name} has values that are not finite")


def _by_usual_name(adapter: Adapter) -> dict[str, Update]:
    named = ((usual_name(f"{module}.weight"), update) for module, update in adapter.updates.items())
    return {name.removesuffix(".weight"): update for name, update in named if name}


def _tensor(half: Half) -> Tensor:
    return torch.frombuffer(bytearray(half.data), dtype=_DTYPES[half.dtype]).view(half.shape)


def _origins(decoder: Decoder) -> Iterator[Origin]:
    for part in (*decoder.embeddings, *decoder.layer_parts):
        for value in vars(part).values():
            yield from value.origins if isinstance(value, Linear) else ()


def _with_linears(part: P, change: Callable[[Linear], Linear]) -> P:
    def changed(value: object) -> object:
        if isinstance(value, Part):
            return _with_linears(value, change)
        return change(value) if isinstance(value, Linear) else value

    return replace(part, **{field.name: changed(getattr(part, field.name)) for field in fields(part)})
