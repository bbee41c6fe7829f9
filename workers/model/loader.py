"""Builds a decoder from a spec and named tensors, by composing blocks."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Attention, Norm
from sameseed.kernels.quantized import same_weights
from sameseed.workers import machine
from sameseed.workers.model.blocks.base import Embedding, FeedForward
from sameseed.workers.model.blocks.delta_net import DeltaNet
from sameseed.workers.model.blocks.embeddings import PositionEmbedding, TokenEmbedding
from sameseed.workers.model.blocks.experts import Experts
from sameseed.workers.model.blocks.experts_beside_mlp import ExpertsBesideMlp
from sameseed.workers.model.blocks.mlp import Mlp
from sameseed.workers.model.blocks.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from sameseed.workers.model.blocks.self_attention import SelfAttention
from sameseed.workers.model.decoder import Decoder, Layer
from sameseed.workers.model.linear import Affine, Linear
from sameseed.workers.model.reader import Reader
from sameseed.workers.model.shard import Shard, check_divides
from sameseed.workers.model.spec import LayerSpec, ModelSpec
from sameseed.workers.model.table import Table
from sameseed.workers.model.weights import Weights


def load_decoder(
    spec: ModelSpec,
    weights: Weights,
    kernels: Kernels,
    context: int,
    dtype: torch.dtype | None = None,
    shard: Shard | None = None,
) -> Decoder:
    """`context` is the number of positions to prepare, and `dtype` overrides that of the matrices."""
    reader = Reader(spec, weights, kernels, context, dtype or weights.dtype, shard or Shard())
    check_divides(spec, reader.shard.count)
    embeddings, final_norm, head = load_ends(reader)
    layers = [load_layer(reader, index) for index in range(len(spec.layers))]
    machine.return_freed_memory()  # the temporary copies can come to a third of the weights
    return Decoder(spec, kernels, reader.dtype, embeddings, layers, final_norm, head)


class Ends(NamedTuple):
    """All of a decoder's weights that lie outside its layers."""

    embeddings: list[Embedding]
    final_norm: Norm
    head: Table


def load_ends(reader: Reader) -> Ends:
    spec = reader.spec
    if spec.style == "gpt2":
        return _gpt2_ends(reader)
    table, head = _table_and_head(reader, "embed_tokens")
    embeddings: list[Embedding] = [TokenEmbedding(table=table, scale=spec.embedding_scale)]
    if spec.per_layer_width:
        embeddings.append(PerLayerEmbedding.load(reader))
    return Ends(embeddings, reader.norm("norm"), head)


def load_layer(reader: Reader, index: int) -> Layer:
    if reader.spec.style == "gpt2":
        return _gpt2_layer(reader, f"h.{index}")
    return _layer(reader, index, reader.spec.layers[index])


def _layer(reader: Reader, index: int, layer: LayerSpec) -> Layer:
    spec, name = reader.spec, f"layers.{index}"
    between, first = reader.norm(f"{name}.post_attention_layernorm"), reader.norm(f"{name}.input_layernorm")
    mixer = (
        DeltaNet.load(reader, f"{name}.linear_attn", layer.delta)
        if layer.delta
        else SelfAttention.load(reader, f"{name}.self_attn", layer)
    )
    mixer = replace(mixer, norm=first, post_norm=between if spec.post_norms else None)

    before = reader.norm(f"{name}.pre_feedforward_layernorm") if spec.post_norms else between
    feed_forward = _feed_forward(reader, name, layer)
    after = reader.norm(f"{name}.post_feedforward_layernorm") if spec.post_norms else None
    feed_forwards = [replace(feed_forward, norm=before, post_norm=after)]
    if spec.per_layer_width:
        feed_forwards.append(PerLayerInput.load(reader, name, index))
    scale = float(reader.floats(f"{name}.layer_scalar", 1)) if spec.layer_scales else 1.0
    return Layer(mixer, feed_forwards, scale, layer.cache_of)


def _feed_forward(reader: Reader, name: str, layer: LayerSpec) -> FeedForward:
    mlp, width = f"{name}.mlp", layer.mlp_width or reader.spec.mlp_width
    if not layer.experts:  # a dense Granite 4 is saved as a mixture that has only its shared expert
        shared = f"{mlp}.shared_expert"
        return Mlp.load(reader, shared if reader.holds(f"{shared}.down_proj") else mlp, width)
    experts = Experts.load(reader, mlp, layer.experts)
    if layer.experts.beside_mlp:
        return ExpertsBesideMlp.load(reader, name, Mlp.load(reader, mlp, width), experts)
    return experts


def _gpt2_ends(reader: Reader) -> Ends:
    spec = reader.spec
    table, head = _table_and_head(reader, "wte")
    positions = reader.table(reader.matrix("wpe", spec.learned_positions, spec.width))
    return Ends([TokenEmbedding(table=table), PositionEmbedding(table=positions)], reader.norm("ln_f"), head)


def _gpt2_layer(reader: Reader, name: str) -> Layer:
    spec, kernels, shard = reader.spec, reader.kernels, reader.shard

    def affine(part: str, outputs: int, inputs: int) -> Affine:
        """GPT-2 stores [inputs, outputs], but a quantized weight always comes as [outputs, inputs]."""
        weight = reader.matrix(f"{name}.{part}", inputs, outputs)
        bias = reader.floats(f"{name}.{part}.bias", outputs)
        return Affine.named(f"{name}.{part}", weight.T if isinstance(weight, Tensor) else weight, bias)

    heads, qkv = shard.share(spec.heads), affine("attn.c_attn", spec.qkv_width, spec.width)
    mixer = SelfAttention(
        norm=reader.norm(f"{name}.ln_1"),
        qkv=Linear.of(kernels, [layer.part(shard) for layer in qkv.split([spec.width] * 3)]),
        attention=Attention(
            heads, heads, spec.head_size, spec.attention_scale, unsharded=(spec.heads, spec.heads)
        ),
        out=reader.closing(affine("attn.c_proj", spec.width, spec.width)),
    )
    mlp = Mlp(
        norm=reader.norm(f"{name}.ln_2"),
        up=Linear.of(kernels, [affine("mlp.c_fc", spec.mlp_width, spec.width).part(shard)]),
        activation=spec.activation,
        down=reader.closing(affine("mlp.c_proj", spec.width, spec.mlp_width)),
    )
    return Layer(mixer, [mlp])


def _table_and_head(reader: Reader, name: str) -> tuple[Table, Table]:
    spec, weights = reader.spec, reader.weights
    if spec.tied and reader.holds("lm_head") and not reader.holds(name):
        name = "lm_head"  # a tied pair is saved once, under either name
    table = weights.take(f"{name}.weight", spec.logits, spec.width)
    packed = reader.table(table)
    if spec.tied and not reader.holds("lm_head"):
        return packed, packed
    head = weights.take("lm_head.weight", spec.logits, spec.width)  # some tied checkpoints store both
    return packed, packed if same_weights(head, table) else reader.table(head)
