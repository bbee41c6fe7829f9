"""The server's settings. Each has one name in YAML, on the command line and in the environment."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Share = Annotated[float, Meta(gt=0, le=1)]
Seconds = Annotated[float, Meta(gt=0, le=1_000_000)]


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Build one with `core.settings.configuration`, which checks the values."""

    model: Annotated[Text, "A name on the Hugging Face hub, or a folder."] = DEFAULT_MODEL
    revision: Annotated[
        Text | None, "The hub's branch, tag or commit. It is resolved once, at the start."
    ] = None
    served_model_name: Annotated[tuple[Text, ...], "The names that clients use. By default, `model`."] = ()
    chat_template: Annotated[Text | None, "A Jinja template, or its file, in place of the model's own."] = (
        None
    )
    tool_format: Annotated[
        Literal["auto", "hermes", "llama3", "mistral"],
        "How the model writes tool calls. `auto` reads it from the chat template.",
    ] = "auto"
    reasoning_start: Annotated[Text | None, "The text that opens reasoning. By default, the template's."] = (
        None
    )
    reasoning_end: Annotated[Text | None, "The text that closes reasoning. By default, the template's."] = (
        None
    )
    reasoning_share: Annotated[Share, "The part of a chat reply that reasoning may take. 1 is no cap."] = 0.8
    logit_bias_presets: Annotated[
        dict[str, dict[str, Any]],
        "Lists that a request names in `logit_bias_preset`, each with `logit_bias` or `ban_scripts`.",
    ] = {}
    unknown_fields: Annotated[
        Literal["refuse", "warn"], "Whether an unknown request field is a 400 or is named in a header."
    ] = "refuse"
    exclude_input_in_output: Annotated[bool, "Leave the prompt out of unstreamed Triton replies."] = False

    device: Annotated[Literal["auto", "cpu", "cuda"], "Where the model runs. `auto` prefers GPUs."] = "auto"
    kernels: Annotated[
        Literal["auto", "numba", "triton"], "The kernel set. `auto` is Numba on a CPU and Triton on a GPU."
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        "The type in which weights are held. `auto` follows the checkpoint.",
    ] = "auto"
    threads: Annotated[Positive | None, "CPU threads of one engine. By default, one for each core."] = None
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None, "Tokens in a prompt and its reply. By default, the model's limit."
    ] = None
    max_slots: Annotated[
        Positive | None, "Sequences that one engine runs at once. By default, by device."
    ] = None
    kv_cache_tokens: Annotated[
        Positive | None,
        "Tokens in one engine's KV cache. By default, by memory. A server takes it all as it starts.",
    ] = None
    step_tokens: Annotated[
        Positive | None, "Tokens that one step computes at most. By default, by device."
    ] = None
    prefix_cache: Annotated[bool, "Reuse the pages of prompts that begin alike."] = True
    speculate: Annotated[
        Annotated[int, Meta(ge=0, le=16)], "Draft tokens to verify in each step. 0 is off."
    ] = 0

    watermark_key_file: Annotated[Text | None, "A file with a decimal 64-bit key. It turns marking on."] = (
        None
    )
    watermark_algorithm: Annotated[
        Literal["gumbel", "dual_key_gumbel"], "Two keys keep marked replies varied from seed to seed."
    ] = "gumbel"
    watermark_alpha: Annotated[
        Annotated[float, Meta(ge=0, le=1)], "The chance that a token uses the second key."
    ] = 0.1
    watermark_context_width: Annotated[
        Annotated[int, Meta(ge=1, le=64)], "How many earlier reply tokens decide a token's mark."
    ] = 4
    watermark_dedup: Annotated[
        Literal["none", "single_turn", "all"],
        "Where a repeated context is sought, to be left unmarked: nowhere, the reply, or the prompt too.",
    ] = "single_turn"
    watermark_history: Annotated[Positive | None, "How many positions that search covers. Null is all."] = (
        8192
    )
    watermark_short_context: Annotated[
        Literal["skip", "pad"], "Whether a reply's first tokens, which lack a full context, are marked."
    ] = "skip"
    watermark_enforce: Annotated[bool, "Refuse requests with `watermarking: false`."] = False
    watermark_detect_route: Annotated[bool, "Serve `/v1/watermark/detect`."] = False

    host: Annotated[Text, "The address to listen on. 0.0.0.0 is every interface."] = "127.0.0.1"
    port: Annotated[Port, "The port to listen on."] = 8000
    api_key: Annotated[
        tuple[Text, ...], "Keys, of which every route but the health routes then needs one."
    ] = ()
    ray_address: Annotated[Text | None, "A Ray cluster to join. By default, a private one is started."] = None
    metrics_port: Annotated[Port | None, "Serve the private cluster's Prometheus metrics on this port."] = (
        None
    )

    replicas: Annotated[Positive | None, "Engine replicas. By default, one for each GPU, or one in all."] = (
        None
    )
    min_replicas: Annotated[Count | None, "The fewest engine replicas when autoscaling. By default, 1."] = (
        None
    )
    max_replicas: Annotated[Positive | None, "The most engine replicas. It turns autoscaling on."] = None
    ingress_replicas: Annotated[Positive, "Replicas that validate, tokenize and stream."] = 1
    max_ingress_replicas: Annotated[Positive | None, "Autoscale from `ingress_replicas` up to this many."] = (
        None
    )
    upscale_delay: Annotated[Seconds, "Seconds of high load before a replica is added."] = 10.0
    downscale_delay: Annotated[Seconds, "Seconds of low load before a replica is removed."] = 300.0
    message_rate: Annotated[
        Positive | None,
        "Messages a second that an engine shares among its streams. By default, 40 on a CPU, 400 on a GPU.",
    ] = None
    bias_cache_bytes: Annotated[Positive, "Memory for packed `logit_bias` lists, in each cache."] = 64 << 20

    stall_timeout: Annotated[Seconds, "Seconds of silence from a replica before its streams move."] = 10.0
    step_timeout: Annotated[Seconds, "Seconds in one step before an engine counts as hung."] = 60.0
    drain_timeout: Annotated[Seconds, "Seconds that a stopping engine gets to finish its replies."] = 20.0
    replica_timeout: Annotated[Seconds, "Seconds that a request waits for a replica before a 503."] = 300.0
    request_timeout: Annotated[Seconds | None, "Seconds that a request may take. Null is no limit."] = 3600.0

    max_queue: Annotated[Count, "Requests that may wait for a slot on each replica. More get a 429."] = 256
    max_body_bytes: Annotated[Positive, "Bytes in a request's body."] = 16 << 20
    max_reply_bytes: Annotated[Positive, "Bytes in one HTTP reply, all of which may be buffered."] = 256 << 20
    max_json_depth: Annotated[Positive, "Levels of nesting in a request's JSON."] = 64
    max_sequences: Annotated[Positive, "Prompts times choices in one request."] = 1024
    max_stop_strings: Annotated[Positive, "Stop strings in one request."] = 64
    max_bad_words: Annotated[Positive, "Bad words in one request."] = 4096
    max_string_bytes: Annotated[Positive, "Bytes in one stop string or bad word."] = 1024
