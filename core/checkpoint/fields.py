"""The types and ranges of the fields that we read in a model's files. Other fields are not checked here."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1, lt=2**31)]
SizeOrZero = Annotated[int, Meta(ge=0, lt=2**31)]
Experts = Annotated[int, Meta(ge=0, le=4096)]
DeltaHeadSize = Annotated[int, Meta(ge=1, le=256)]
Count = Annotated[int, Meta(ge=0, lt=2**63 - 1)]
Layers = Annotated[int, Meta(ge=1, le=10_000)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NotNegative = Annotated[float, Meta(ge=0, le=1e30)]
TokenId = Annotated[int, Meta(ge=0, lt=2**24)]
EndTokens = int | list[int] | None
FileName = Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{1,255}\Z")]
_NOT_EMPTY = Meta(min_length=1)


class RopeFields(Struct):
    rope_type: str | None = None
    rope_theta: Positive = 1.0
    factor: Positive | None = None
    original_max_position_embeddings: Positive | None = None
    full_attention: "RopeFields | None" = None
    sliding_attention: "RopeFields | None" = None


class ConfigFields(Struct):
    """What is read in the config.json of any family."""

    model_type: str | None = None
    vocab_size: Size | None = None
    eos_token_id: EndTokens = None
    max_position_embeddings: Count | None = None
    n_positions: Count | None = None
    rope_scaling: RopeFields | None = None
    rope_parameters: RopeFields | None = None
    auto_map: dict[str, Any] | None = None
    text_config: "ConfigFields | None" = None


class ArchitectureFields(Struct):
    """The rest of a supported family's config.json. transformers checks types, but few ranges."""

    hidden_size: Size | None = None
    intermediate_size: Size | None = None
    num_hidden_layers: Layers | None = None
    num_attention_heads: Size | None = None
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    sliding_window: SizeOrZero | None = None
    rms_norm_eps: NotNegative | None = None
    rope_theta: Positive | None = None
    rope_local_base_freq: Positive | None = None
    query_pre_attn_scalar: Positive | None = None
    attn_logit_softcapping: NotNegative | None = None
    final_logit_softcapping: NotNegative | None = None
    layer_types: list[str] | None = None
    layers_block_type: list[str] | None = None
    num_experts: Experts | None = None
    num_local_experts: Experts | None = None
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: SizeOrZero | None = None
    shared_intermediate_size: SizeOrZero | None = None
    decoder_sparse_step: Size | None = None
    linear_num_key_heads: Size | None = None
    linear_num_value_heads: Size | None = None
    linear_key_head_dim: DeltaHeadSize | None = None
    linear_value_head_dim: DeltaHeadSize | None = None
    global_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    num_kv_shared_layers: SizeOrZero | None = None
    hidden_size_per_layer_input: SizeOrZero | None = None
    embedding_multiplier: Positive | None = None
    attention_multiplier: Positive | None = None
    residual_multiplier: Positive | None = None
    logits_scaling: Positive | None = None
    n_embd: Size | None = None
    n_inner: Size | None = None
    n_layer: Layers | None = None
    n_head: Size | None = None
    layer_norm_epsilon: NotNegative | None = None
    text_config: "ArchitectureFields | None" = None


class WeightIndex(Struct):
    weight_map: dict[str, FileName] = {}


class AddedToken(Struct):
    content: str
    special: bool | None = None


class NumberedToken(AddedToken, kw_only=True):
    id: TokenId


class TokenizerModel(Struct):
    vocab: Annotated[dict[str, TokenId], _NOT_EMPTY] | Annotated[list[tuple[str, float]], _NOT_EMPTY]


class TokenizerStep(Struct):
    type: str = ""
    decoders: "list[TokenizerStep]" = []
    pretokenizers: "list[TokenizerStep]" = []

    def kinds(self) -> list[str]:
        """Its type, or the types of all the steps in a sequence."""
        return [kind for step in self.decoders + self.pretokenizers for kind in step.kinds()] or [self.type]


class TokenizerFields(Struct):
    """tokenizer.json."""

    model: TokenizerModel
    added_tokens: list[NumberedToken] | None = None
    pre_tokenizer: TokenizerStep | None = None
    decoder: TokenizerStep | None = None


class NamedTemplate(Struct):
    name: str
    template: str


class DeclaredTokens(Struct):
    """tokenizer_config.json and special_tokens_map.json."""

    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    added_tokens_decoder: dict[TokenId, AddedToken] | None = None
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None
