"""A model's architecture: everything but the weights that its arithmetic depends on.

As in a protobuf message, each field has a number, and the fingerprint hashes that instead of its name. So
rename and reorder fields freely, but never change a field's number or default, nor reuse a number.
"""

from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, Literal, get_args

from sameseed.kernels.operands import Activation


@dataclass(frozen=True)
class Rope:
    frequencies: Annotated[tuple[float, ...], 1]  # one for each pair of the dimensions that turn
    scale: Annotated[float, 2] = 1.0  # multiplies the cosines and sines
    # A query is multiplied by 1 + query_growth * ln(1 + position // growth_period).
    query_growth: Annotated[float, 3] = 0.0
    growth_period: Annotated[int, 4] = 0


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    key_heads: Annotated[int, 1]
    value_heads: Annotated[int, 2]
    key_size: Annotated[int, 3]
    value_size: Annotated[int, 4]
    alternating: Annotated[bool, 5] = False  # as in `DeltaRule`


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: Annotated[int, 1]
    chosen: Annotated[int, 2]  # for each token
    width: Annotated[int, 3]
    renormalized: Annotated[bool, 4] = True  # as in `Router`
    shared_width: Annotated[int, 5] = 0  # of an expert that every token takes, if there is one
    shared_gate: Annotated[bool, 6] = False  # that expert's output has a weight too
    beside_mlp: Annotated[bool, 7] = False  # the layer keeps its dense MLP, and both have norms of their own


@dataclass(frozen=True)
class LayerSpec:
    rope: Annotated[Rope | None, 1] = None
    window: Annotated[int, 2] = 0  # the sliding window in tokens; 0 is full attention
    delta: Annotated[DeltaSpec | None, 3] = None  # in place of attention
    experts: Annotated[ExpertsSpec | None, 4] = None  # in place of the dense MLP
    # These three are 0 where they are the model's.
    head_size: Annotated[int, 5] = 0
    kv_heads: Annotated[int, 6] = 0
    mlp_width: Annotated[int, 7] = 0
    values_are_keys: Annotated[bool, 8] = False  # one matrix projects both
    cache_of: Annotated[int | None, 9] = None  # the earlier layer whose keys and values it attends to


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
    residual_scale: Annotated[float, 23] = 1.0  # multiplies each block's output
    logit_divisor: Annotated[float, 24] = 1.0
    sinks: Annotated[bool, 25] = False
    attention_gate: Annotated[bool, 26] = False  # each query head comes with a gate for its output
    value_norm: Annotated[bool, 27] = False  # normalize each head's value, without a weight
    layer_scales: Annotated[bool, 28] = False  # each layer ends by multiplying the stream by its own number
    per_layer_width: Annotated[int, 29] = 0  # of the embedding that each layer has of the token, if any

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size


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
