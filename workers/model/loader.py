"""Builds a decoder from a spec and named tensors."""

import torch
from torch import Tensor

from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import Attention, Matrix, Norm
from sameseed.kernels.quantized import Quantized, Weight, same_weights
from sameseed.workers import machine
from sameseed.workers.model.blocks.mlp import Mlp
from sameseed.workers.model.blocks.self_attention import SelfAttention
from sameseed.workers.model.decoder import Decoder, Layer
from sameseed.workers.model.linear import Linear
from sameseed.workers.model.spec import LayerSpec, ModelSpec, Rope
from sameseed.workers.model.weights import Weights


def load_decoder(
    spec: ModelSpec, weights: Weights, kernels: Kernels, context: int, dtype: torch.dtype | None = None
) -> Decoder:
    """`context` is the number of positions to prepare, and `dtype` overrides that of the matrices."""
    loader = _Loader(spec, weights, kernels, context, dtype or weights.dtype)
    decoder = loader.gpt2() if spec.style == "gpt2" else loader.llama()
    machine.return_freed_memory()  # the temporary copies can come to a third of the weights
    return decoder


class _Loader:
    def __init__(
        self, spec: ModelSpec, weights: Weights, kernels: Kernels, context: int, dtype: torch.dtype
    ) -> None:
        self.spec, self.weights, self.kernels, self.dtype = spec, weights, kernels, dtype
        ropes = {layer.rope for layer in spec.layers}
        self.rotations = {rope: _rotation(rope, context).to(kernels.device) for rope in ropes if rope}

    def llama(self) -> Decoder:
        embedding, head = self.embedding_and_head("embed_tokens")
        layers = [self.llama_layer(f"layers.{index}", layer) for index, layer in enumerate(self.spec.layers)]
        return Decoder(self.spec, self.kernels, self.dtype, embedding, None, layers, self.norm("norm"), head)

    def llama_layer(self, name: str, layer: LayerSpec) -> Layer:
        spec, attention, mlp = self.spec, f"{name}.self_attn", f"{name}.mlp"
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        up = {f"{mlp}.gate_proj": spec.mlp_width, f"{mlp}.up_proj": spec.mlp_width}
        after_attention = self.norm(f"{name}.post_attention_layernorm")
        mixer = SelfAttention(
            norm=self.norm(f"{name}.input_layernorm"),
            qkv=self.linear(qkv, spec.width, spec.qkv_bias),
            attention=self.attention(attention, layer),
            out=self.linear({f"{attention}.o_proj": spec.width}, queries, spec.out_bias),
            post_norm=after_attention if spec.post_norms else None,
        )
        feed_forward = Mlp(
            norm=self.norm(f"{name}.pre_feedforward_layernorm") if spec.post_norms else after_attention,
            up=self.linear(up, spec.width, spec.mlp_bias),
            activation=spec.activation,
            down=self.linear({f"{mlp}.down_proj": spec.width}, spec.mlp_width, spec.mlp_bias),
            post_norm=self.norm(f"{name}.post_feedforward_layernorm") if spec.post_norms else None,
        )
        return Layer(mixer, feed_forward)

    def gpt2(self) -> Decoder:
        embedding, head = self.embedding_and_head("wte")
        positions = self.pack(self.weights.take("wpe.weight", self.spec.learned_positions, self.spec.width))
        layers = [self.gpt2_layer(f"h.{index}", layer) for index, layer in enumerate(self.spec.layers)]
        return Decoder(
            self.spec, self.kernels, self.dtype, embedding, positions, layers, self.norm("ln_f"), head
        )

    def gpt2_layer(self, name: str, layer: LayerSpec) -> Layer:
        spec = self.spec
        mixer = SelfAttention(
            norm=self.norm(f"{name}.ln_1"),
            qkv=self.transposed(f"{name}.attn.c_attn", spec.qkv_width, spec.width),
            attention=self.attention(f"{name}.attn", layer),
            out=self.transposed(f"{name}.attn.c_proj", spec.width, spec.width),
        )
        feed_forward = Mlp(
            norm=self.norm(f"{name}.ln_2"),
            up=self.transposed(f"{name}.mlp.c_fc", spec.mlp_width, spec.width),
            activation=spec.activation,
            down=self.transposed(f"{name}.mlp.c_proj", spec.width, spec.mlp_width),
        )
        return Layer(mixer, feed_forward)

    def embedding_and_head(self, name: str) -> tuple[Matrix, Matrix]:
        shape = self.spec.logits, self.spec.width
        holds = self.weights.holds
        if self.spec.tied and holds("lm_head.weight") and not holds(f"{name}.weight"):
            name = "lm_head"  # a tied pair is saved once, under either name
        table = self.weights.take(f"{name}.weight", *shape)
        embedding = self.pack(table)
        if self.spec.tied and not holds("lm_head.weight"):
            return embedding, embedding
        head = self.weights.take("lm_head.weight", *shape)  # some tied checkpoints store both
        return embedding, embedding if same_weights(head, table) else self.pack(head)

    def attention(self, name: str, layer: LayerSpec) -> Attention:
        spec = self.spec
        return Attention(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            scale=spec.attention_scale,
            window=layer.window,
            soft_cap=spec.attention_cap,
            rotation=self.rotations[layer.rope] if layer.rope else None,
            query_norm=self.norm(f"{name}.q_norm", spec.head_size) if spec.head_norms else None,
            key_norm=self.norm(f"{name}.k_norm", spec.head_size) if spec.head_norms else None,
        )

    def norm(self, name: str, width: int | None = None) -> Norm:
        width = width or self.spec.width
        bias = self.vector(f"{name}.bias", width) if self.spec.style == "gpt2" else None
        return Norm(self.vector(f"{name}.weight", width) + self.spec.norm_offset, self.spec.norm_eps, bias)

    def linear(self, parts: dict[str, int], inputs: int, biased: bool) -> Linear:
        weights = [self.weights.take(f"{name}.weight", outputs, inputs) for name, outputs in parts.items()]
        biases = [self.vector(f"{name}.bias", outputs) for name, outputs in parts.items() if biased]
        return Linear.of(self.kernels, list(map(self.converted, weights)), biases)

    def transposed(self, name: str, outputs: int, inputs: int) -> Linear:
        """GPT-2 stores [inputs, outputs], but a quantized weight always comes as [outputs, inputs]."""
        weight, bias = (
            self.weights.take(f"{name}.weight", inputs, outputs),
            self.vector(f"{name}.bias", outputs),
        )
        return Linear.of(
            self.kernels, [self.converted(weight.T if isinstance(weight, Tensor) else weight)], [bias]
        )

    def vector(self, name: str, width: int) -> Tensor:
        vector = self.weights.take(name, width)
        assert isinstance(vector, Tensor), "only matrices are quantized"
        return vector.to(self.kernels.device, torch.float32, copy=True)

    def pack(self, weight: Weight) -> Matrix:
        return self.kernels.pack(self.converted(weight))

    def converted(self, weight: Weight) -> Weight:
        return weight if isinstance(weight, Quantized) else weight.to(self.dtype)


def _rotation(rope: Rope, context: int) -> Tensor:
    # The angles are rounded to float32 as in training. Their cosines in float64 round alike on any machine.
    angles = torch.outer(torch.arange(context).float(), torch.tensor(rope.frequencies)).double()
    return (torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale).float()
