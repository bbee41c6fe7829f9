"""All that tells one model's arithmetic from another's."""

from dataclasses import dataclass
from typing import Literal

from sameseed.kernels.operands import Activation


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # one for each pair of a head's dimensions
    scale: float = 1.0  # of the cosines and sines


@dataclass(frozen=True)
class LayerSpec:
    rope: Rope | None = None
    window: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    logits: int  # rows of the output head, which may pad the tokenizer's vocabulary
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    attention_scale: float
    activation: Activation = "silu"
    tied: bool = False  # the embedding table is the output head too
    # GPT-2 has layer norms, no gate in the MLP, and its own names and orientation for weights.
    style: Literal["llama", "gpt2"] = "llama"
    learned_positions: int = 0
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on queries and keys
    post_norms: bool = False  # on what attention and the MLP add to the stream
    norm_offset: float = 0.0  # added to every norm's weight
    embedding_scale: float = 1.0
    attention_cap: float = 0.0
    logit_cap: float = 0.0

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def up_width(self) -> int:
        return self.mlp_width if self.style == "gpt2" else 2 * self.mlp_width
