"""The keys of a GGUF header that describe the model."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from sameseed.core.checkpoint.fields import Layers, NotNegative, Positive, Size
from sameseed.core.checkpoint.files import Json

_SizeOrZero = Annotated[int, Meta(ge=0, lt=2**31)]


class Scaling(Struct, forbid_unknown_fields=True):
    """The keys under `rope.scaling`. An unknown one is refused, since it may change the arithmetic."""

    type: Literal["none", "linear", "yarn"] = "linear"
    factor: NotNegative = 0.0
    original_context_length: Size | None = None
    yarn_attn_factor: Positive | None = None  # not applied: it holds either of two config fields
    yarn_beta_fast: Positive | None = None
    yarn_beta_slow: Positive | None = None
    yarn_truncate: bool | None = None
    finetuned: bool | None = None  # in Granite, whether there is any RoPE; elsewhere only a remark


class Keys(Struct, kw_only=True):
    """The keys that begin with the architecture's name. A list has an item for each block."""

    blocks: Layers = field(name="block_count")
    draft_blocks: _SizeOrZero = field(name="nextn_predict_layers", default=0)  # the last ones; never run
    context: Size = field(name="context_length")
    width: Size = field(name="embedding_length")
    mlp_width: Size | list[Size] | None = field(name="feed_forward_length", default=None)
    per_layer_width: _SizeOrZero = field(name="embedding_length_per_layer_input", default=0)
    embedding_scale: Positive = 1.0
    residual_scale: Positive = 1.0
    logit_divisor: Positive = field(name="logit_scale", default=1.0)
    logit_cap: NotNegative | None = field(name="final_logit_softcapping", default=None)
    rms_eps: NotNegative | None = field(name="attention.layer_norm_rms_epsilon", default=None)
    layer_norm_eps: NotNegative | None = field(name="attention.layer_norm_epsilon", default=None)

    heads: Size = field(name="attention.head_count")
    kv_heads: Size | list[Size] | None = field(name="attention.head_count_kv", default=None)
    key_length: Size | None = field(name="attention.key_length", default=None)
    causal: bool = field(name="attention.causal", default=True)
    attention_scale: Positive | None = field(name="attention.scale", default=None)
    attention_cap: NotNegative | None = field(name="attn_logit_softcapping", default=None)
    query_growth: NotNegative = field(name="attention.temperature_scale", default=0.0)
    sharing_layers: _SizeOrZero = field(name="attention.shared_kv_layers", default=0)

    window: _SizeOrZero = field(name="attention.sliding_window", default=0)
    # Every so many layers have full attention; or, for each layer, whether it has a window.
    window_pattern: Size | list[bool] | None = field(name="attention.sliding_window_pattern", default=None)
    window_key_length: Size | None = field(name="attention.key_length_swa", default=None)
    window_rotated: Size | None = field(name="rope.dimension_count_swa", default=None)
    window_theta: Positive = field(name="rope.freq_base_swa", default=10_000.0)

    experts: _SizeOrZero = field(name="expert_count", default=0)
    chosen_experts: _SizeOrZero = field(name="expert_used_count", default=0)
    expert_width: _SizeOrZero = field(name="expert_feed_forward_length", default=0)
    shared_width: _SizeOrZero = field(name="expert_shared_feed_forward_length", default=0)

    # Gated DeltaNet borrows Mamba's keys.
    recurrent: list[bool] | None = field(name="attention.recurrent_layers", default=None)
    attention_period: Size = field(name="full_attention_interval", default=4)
    delta_taps: _SizeOrZero = field(name="ssm.conv_kernel", default=0)
    delta_key_heads: Size = field(name="ssm.group_count", default=1)
    delta_value_heads: Size = field(name="ssm.time_step_rank", default=1)
    delta_key_size: Size = field(name="ssm.state_size", default=1)
    delta_values: Size = field(name="ssm.inner_size", default=1)

    rotated: Size | None = field(name="rope.dimension_count", default=None)
    has_rope: list[bool] | None = field(name="attention.rope_pattern", default=None)
    theta: Positive = field(name="rope.freq_base", default=10_000.0)
    older_factor: NotNegative = field(name="rope.scale_linear", default=0.0)
    scaling: Scaling = field(name="rope.scaling")
    rope_scale: Positive = field(name="rope.scaling.attn_factor", default=1.0)
    mscale_all_dim: NotNegative = field(name="rope.scaling.yarn_log_multiplier", default=0.0)

    def __post_init__(self) -> None:
        for name, key in zip(self.__struct_fields__, self.__struct_encode_fields__, strict=True):
            if isinstance(value := getattr(self, name), list) and len(value) != self.blocks:
                raise ValueError(f"{key} has {len(value)} items, and block_count is {self.blocks}")
        if self.layers < 1:
            raise ValueError("nextn_predict_layers leaves no other layer")
        if not self.mlp_width and not self.expert_width:
            raise ValueError("it lacks feed_forward_length")

    @property
    def layers(self) -> int:
        return self.blocks - self.draft_blocks

    @property
    def head_size(self) -> int:
        return self.key_length or self.width // self.heads

    def mlp_width_in(self, layer: int) -> int:
        return self.mlp_width[layer] if isinstance(self.mlp_width, list) else self.mlp_width or 0

    def kv_heads_in(self, layer: int) -> int:
        return self.kv_heads[layer] if isinstance(self.kv_heads, list) else self.kv_heads or self.heads

    def by_layer(self, pattern: int | list[bool]) -> list[bool]:
        """A number stands for a list in which every so many layers are False."""
        if isinstance(pattern, list):
            return pattern[: self.layers]
        return [(index + 1) % pattern != 0 for index in range(self.layers)]

    def rope_parameters(self) -> Json:
        scaling, rope = self.scaling, plain_rope(self.theta, self.rotated, self.head_size)
        if scaling.type != "none" and (factor := scaling.factor or self.older_factor):
            rope |= {"rope_type": scaling.type, "factor": factor}
        if rope["rope_type"] == "yarn":
            rope |= {
                "original_max_position_embeddings": scaling.original_context_length or self.context,
                "beta_fast": scaling.yarn_beta_fast,
                "beta_slow": scaling.yarn_beta_slow,
                "truncate": scaling.yarn_truncate,
            }
        return {name: value for name, value in rope.items() if value is not None}


def plain_rope(theta: float, rotated: int | None, head_size: int) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": theta}
    if rotated and head_size not in (0, rotated):
        rope["partial_rotary_factor"] = rotated / head_size
    return rope
