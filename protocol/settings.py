"""The server's settings. Each has one name in YAML, on the command line and in the environment."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Positive = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(gt=0, le=1)]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str = DEFAULT_MODEL
    revision: str | None = None
    served_model_name: tuple[str, ...] = ()
    chat_template: str | None = None
    tool_format: Literal["auto", "hermes", "llama3", "mistral"] = "auto"
    reasoning_start: str | None = None
    reasoning_end: str | None = None
    reasoning_share: Share = 0.8
    logit_bias_presets: dict[str, dict[str, Any]] = {}
    unknown_fields: Literal["refuse", "warn"] = "refuse"
    exclude_input_in_output: bool = False

    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: Literal["auto", "numba", "triton"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    threads: Positive | None = None
    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    max_slots: Positive | None = None
    kv_cache_tokens: Positive | None = None
    step_tokens: Positive | None = None
    prefix_cache: bool = True
    speculate: Annotated[int, Meta(ge=0, le=16)] = 0

    watermark_key_file: str | None = None
    watermark_algorithm: Literal["gumbel", "dual_key_gumbel"] = "gumbel"
    watermark_alpha: Annotated[float, Meta(ge=0, le=1)] = 0.1
    watermark_context_width: Annotated[int, Meta(ge=1, le=64)] = 4
    watermark_dedup: Literal["none", "single_turn", "all"] = "single_turn"
    watermark_history: Positive | None = 8192
    watermark_short_context: Literal["skip", "pad"] = "skip"
    watermark_enforce: bool = False
    watermark_detect_route: bool = False

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=1, le=65535)] = 8000
    api_key: tuple[str, ...] = ()
    ray_address: str | None = None

    max_body_bytes: Positive = 16 << 20
    max_json_depth: Positive = 64
    max_sequences: Positive = 1024
    max_stop_strings: Positive = 64
    max_bad_words: Positive = 4096
    max_string_bytes: Positive = 1024
