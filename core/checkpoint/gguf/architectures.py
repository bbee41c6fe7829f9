"""From a GGUF header to the config.json that the model had before it was converted."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from sameseed.core.checkpoint.fields import Layers, NotNegative, Positive, Size
from sameseed.core.checkpoint.files import Json, checked
from sameseed.core.checkpoint.gguf.header import Header
from sameseed.core.errors import SetupError


class _Keys(Struct, kw_only=True):
    """The keys that begin with the architecture's name."""

    layers: Layers = field(name="block_count")
    context: Size = field(name="context_length")
    width: Size = field(name="embedding_length")
    mlp_width: Size = field(name="feed_forward_length")
    heads: Size = field(name="attention.head_count")
    kv_heads: Size | None = field(name="attention.head_count_kv", default=None)
    key_length: Size | None = field(name="attention.key_length", default=None)
    causal: bool = field(name="attention.causal", default=True)
    rms_eps: NotNegative | None = field(name="attention.layer_norm_rms_epsilon", default=None)
    layer_norm_eps: NotNegative | None = field(name="attention.layer_norm_epsilon", default=None)
    window: Annotated[int, Meta(ge=0, lt=2**31)] = field(name="attention.sliding_window", default=0)
    # Every so many layers have full attention; or, for each layer, whether it has a window.
    window_pattern: Size | list[bool] | None = field(name="attention.sliding_window_pattern", default=None)
    attention_cap: NotNegative | None = field(name="attn_logit_softcapping", default=None)
    logit_cap: NotNegative | None = field(name="final_logit_softcapping", default=None)
    experts: int = field(name="expert_count", default=0)
    rotated: Size | None = field(name="rope.dimension_count", default=None)
    theta: Positive = field(name="rope.freq_base", default=10_000.0)
    window_theta: Positive = field(name="rope.freq_base_swa", default=10_000.0)
    older_factor: NotNegative = field(name="rope.scale_linear", default=0.0)

    @property
    def head_size(self) -> int:
        return self.key_length or self.width // self.heads


class _Scaling(Struct, forbid_unknown_fields=True):
    """The keys under `rope.scaling`. An unknown one is refused, since it may change the arithmetic."""

    type: Literal["none", "linear", "yarn"] = "linear"
    factor: NotNegative = 0.0
    original_context_length: Size | None = None
    yarn_attn_factor: Positive | None = None  # not applied: it holds either of two config fields
    yarn_beta_fast: Positive | None = None
    yarn_beta_slow: Positive | None = None
    yarn_truncate: bool | None = None
    finetuned: bool = False  # only a remark


def _nothing(keys: _Keys, rope: Json) -> Json:
    return {}


def _gemma2(keys: _Keys, rope: Json) -> Json:
    return _gemma(keys, keys.window or 4096, period=2, layers_of_27b=46)


def _gemma3(keys: _Keys, rope: Json) -> Json:
    local = {"rope_type": "default", "rope_theta": keys.window_theta}
    ropes = {"rope_parameters": {"full_attention": rope, "sliding_attention": local}}
    return _gemma(keys, keys.window, period=6, layers_of_27b=62) | ropes


def _gemma(keys: _Keys, window: int, period: int, layers_of_27b: int) -> Json:
    pattern = keys.window_pattern or period
    if isinstance(pattern, int):
        pattern = [(index + 1) % pattern != 0 for index in range(keys.layers)]
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in pattern],
        "attn_logit_softcapping": keys.attention_cap,
        "final_logit_softcapping": keys.logit_cap,
        # No key holds it. Of Google's sizes, only 27B does not use the head size.
        "query_pre_attn_scalar": keys.width // keys.heads if keys.layers == layers_of_27b else keys.head_size,
    }


@dataclass(frozen=True)
class Architecture:
    """A family, and what llama.cpp's converter does to it."""

    model_type: str
    own_fields: Callable[[_Keys, Json], Json] = _nothing  # rebuilds config fields that only it has
    paired_rotary: bool = False  # the rows of a query or key head alternate between its two halves
    offset_norms: bool = False  # the norms' weights have the family's offset added
    transposed: bool = False  # the layers' matrices were [inputs, outputs]
    needed_keys: tuple[str, ...] = ()  # whose usual default would be wrong for it


ARCHITECTURES = {
    "llama": Architecture("llama", paired_rotary=True),  # Mistral too
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "gemma2": Architecture("gemma2", _gemma2, offset_norms=True),
    "gemma3": Architecture("gemma3_text", _gemma3, offset_norms=True, needed_keys=("rope.freq_base",)),
    "gpt2": Architecture("gpt2", transposed=True),
}


def architecture_of(header: Header, path: Path) -> str:
    name = str(header.keys.get("general.architecture"))
    if header.keys.get("general.type") == "adapter":
        raise SetupError(f"{path} is a LoRA adapter, not a whole model: merge it with llama-export-lora")
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise SetupError(f"{path}: general.architecture: {name!r:.80} is not supported; these are: {known}")
    return name


def config_of(header: Header, path: Path) -> Json:
    name = architecture_of(header, path)
    keys = checked(header.under(name), _Keys, f"{path}: {name}")
    if keys.experts:
        raise SetupError(f"{path}: {name}.expert_count: a mixture of experts is not supported")
    for key in ARCHITECTURES[name].needed_keys:
        if f"{name}.{key}" not in header.keys:
            raise SetupError(f"{path} lacks the key {name}.{key}: use a file that llama.cpp converted")
    for needed in ("token_embd.weight", f"blk.{keys.layers - 1}.attn_norm.weight"):
        if needed not in header.tensors:
            raise SetupError(f"{path} lacks the tensor {needed}")
    config = {
        "model_type": ARCHITECTURES[name].model_type,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "is_causal": keys.causal,
    }
    if name == "gpt2":
        config |= _gpt2(keys)
    else:
        scaling = checked(header.under(f"{name}.rope.scaling"), _Scaling, f"{path}: {name}.rope.scaling")
        rope = _rope(keys, scaling)
        config |= (
            _common(keys, header) | {"rope_parameters": rope} | ARCHITECTURES[name].own_fields(keys, rope)
        )
    return config


def _common(keys: _Keys, header: Header) -> Json:
    return {
        "num_hidden_layers": keys.layers,
        "max_position_embeddings": keys.context,
        "hidden_size": keys.width,
        "intermediate_size": keys.mlp_width,
        "num_attention_heads": keys.heads,
        "num_key_value_heads": keys.kv_heads or keys.heads,
        "head_dim": keys.head_size,
        "rms_norm_eps": keys.rms_eps,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
    }


def _gpt2(keys: _Keys) -> Json:
    return {
        "n_layer": keys.layers,
        "n_positions": keys.context,
        "n_embd": keys.width,
        "n_inner": keys.mlp_width,
        "n_head": keys.heads,
        "layer_norm_epsilon": keys.layer_norm_eps,
    }


def _rope(keys: _Keys, scaling: _Scaling) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": keys.theta}
    if keys.rotated and keys.head_size not in (0, keys.rotated):
        rope["partial_rotary_factor"] = keys.rotated / keys.head_size
    if scaling.type != "none" and (factor := scaling.factor or keys.older_factor):
        rope |= {"rope_type": scaling.type, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope |= {
            "original_max_position_embeddings": scaling.original_context_length or keys.context,
            "beta_fast": scaling.yarn_beta_fast,
            "beta_slow": scaling.yarn_beta_slow,
            "truncate": scaling.yarn_truncate,
        }
    return {name: value for name, value in rope.items() if value is not None}
