"""A second embedding of the token, of which each layer mixes its own part into the stream."""

from dataclasses import dataclass, replace
from typing import Self

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Activation, Batch, Norm
from sameseed.workers.model.blocks.base import Activations, Buffer, Embedding, FeedForward
from sameseed.workers.model.linear import Linear
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.spec import ModelSpec
from sameseed.workers.model.table import Table

_HALF_ROOT = 0.5**0.5  # the two sources are averaged so that their sum keeps their size


def _all_layers(spec: ModelSpec) -> Buffer:
    return Buffer("per-layer inputs", len(spec.layers) * spec.per_layer_width)


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Embedding):
    """Makes the inputs of all layers, from a projection of the stream and from a table."""

    inputs: Buffer
    project: Linear
    norm: Norm
    table: Table

    @classmethod
    def load(cls, reader: Reader) -> Self:
        spec, inputs = reader.spec, _all_layers(reader.spec)
        norm = reader.norm("per_layer_projection_norm", spec.per_layer_width)
        return cls(
            inputs=inputs,
            project=reader.linear({"per_layer_model_projection": inputs.width}, spec.width),
            norm=replace(norm, weight=norm.weight * _HALF_ROOT),
            table=reader.table(
                reader.weights.take("embed_tokens_per_layer.weight", spec.logits, inputs.width)
            ),
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.inputs,)

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        (inputs,), width = a.of(self), len(self.norm.weight)
        kernels.scale(a.stream, self.project.inputs**-0.5, a.normed)
        self.project.apply(kernels, a.normed, inputs)
        by_layer = inputs.view(-1, width)
        kernels.norm(by_layer, self.norm, by_layer)
        self.table.embed(kernels, batch.tokens, inputs, width**0.5 * _HALF_ROOT, add=True)


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(FeedForward):
    inputs: Buffer
    columns: slice  # this layer's
    gate: Linear
    activation: Activation
    out: Linear

    @classmethod
    def load(cls, reader: Reader, layer: str, index: int) -> Self:
        spec, width = reader.spec, reader.spec.per_layer_width
        return cls(
            inputs=_all_layers(spec),
            columns=slice(index * width, (index + 1) * width),
            gate=reader.linear({f"{layer}.per_layer_input_gate": width}, spec.width),
            activation=spec.activation,
            out=reader.linear({f"{layer}.per_layer_projection": spec.width}, width),
            post_norm=reader.norm(f"{layer}.post_per_layer_input_norm"),
        )

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs, Buffer("gated input", self.gate.outputs)

    def apply(self, kernels: Kernels, a: Activations, batch: Batch) -> None:
        inputs, gated = a.of(self)
        self.gate.apply(kernels, a.normed, gated)
        kernels.activate(gated, self.activation, gated, times=inputs[:, self.columns])
        self.out.apply(kernels, gated, a.update)
