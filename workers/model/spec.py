"""A model's architecture: everything but the weights that its arithmetic depends on.

As in a protobuf message, each field has a number, and the fingerprint hashes that instead of its name. So
rename and reorder fields freely, but never change a field's number or default, nor reuse a number.
"""

from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, Literal, get_args

from sameseed.kernels.operands import Activation


@dataclass(frozen=True)
class Rope:
    frequencies: Annotated[tuple[float, ...], 1]  # one for each pair of a head's dimensions
    scale: Annotated[float, 2] = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class LayerSpec:
    rope: Annotated[Rope | None, 1] = None
    window: Annotated[int, 2] = 0  # the sliding window in tokens; 0 is full attention


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    logits: Annotated[int, 1]  # rows of the output head, which may exceed the tokenizer's vocabulary
    width: Annotated[int, 2]  # the hidden size
    mlp_width: Annotated[int, 3]
    heads: Annotated[int, 4]
    kv_heads: Annotated[int, 5]
    head_size: Annotated[int, 6]
    layers: Annotated[tuple[LayerSpec, ...], 7]
    norm_eps: Annotated[float, 8]
    attention_scale: Annotated[float, 9]
    activation: Annotated[Activation, 10] = "silu"
    tied: Annotated[bool, 11] = False  # the embedding table is the output head too
    # GPT-2 has LayerNorm, no gate in the MLP, and its own names and orientation for weights.
    style: Annotated[Literal["llama", "gpt2"], 12] = "llama"
    learned_positions: Annotated[int, 13] = 0  # rows of the position embedding, if there is one
    qkv_bias: Annotated[bool, 14] = False
    out_bias: Annotated[bool, 15] = False
    mlp_bias: Annotated[bool, 16] = False
    head_norms: Annotated[bool, 17] = False  # normalize each head's query and key
    post_norms: Annotated[bool, 18] = False  # normalize attention and MLP outputs before the residual add
    norm_offset: Annotated[float, 19] = 0.0  # added to every norm's weight
    embedding_scale: Annotated[float, 20] = 1.0
    attention_cap: Annotated[float, 21] = 0.0  # the soft cap on attention scores; 0 is none
    logit_cap: Annotated[float, 22] = 0.0  # the soft cap on logits; 0 is none

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def up_width(self) -> int:
        return self.mlp_width if self.style == "gpt2" else 2 * self.mlp_width


def by_field_number(value: Any) -> Any:
    """A spec as plain data. Defaults are left out, so that a new field changes no existing fingerprint."""
    if isinstance(value, tuple):
        return [by_field_number(item) for item in value]
    if not is_dataclass(value):
        return value
    return {
        get_args(field.type)[1]: by_field_number(getattr(value, field.name))
        for field in fields(value)
        if getattr(value, field.name) != field.default
    }
