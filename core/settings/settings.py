"""The server's settings. Each has one name in YAML, on the command line and in the environment."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from sameseed.core.logs import LogFormat
from sameseed.core.settings.scopes import Scope

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Text = Annotated[str, Meta(min_length=1)]
Fingerprint = Annotated[str, Meta(pattern=r"^fp_[0-9a-f]{12}\Z", description="`fp_` and 12 hex digits")]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Share = Annotated[float, Meta(gt=0, le=1)]
Percent = Annotated[int, Meta(ge=0, le=100)]
Seconds = Annotated[float, Meta(gt=0, le=1_000_000)]
ContextLength = Annotated[int, Meta(ge=2)]
ContextWidth = Annotated[int, Meta(ge=1, le=64)]
Rank = Annotated[int, Meta(ge=1, le=512)]
DraftCount = Annotated[int, Meta(ge=0, le=16)]
RoundingName = Literal["auto", "float32", "bfloat16", "int8"]
Dedup = Literal["none", "single_turn", "all"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
KernelSet = Literal["auto", "numba", "triton"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
ToolFormatName = Literal[
    "auto", "hermes", "llama3", "mistral", "mistral_args", "qwen_xml", "harmony", "gemma4", "glm45", "glm47",
    "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "deepseek_v41", "phi4", "pythonic", "lfm2",
    "olmo3",
]  # fmt: skip
WatermarkAlgorithm = Literal["gumbel", "dual_key_gumbel"]

# The headings of `--help` and of docs/settings.md.
MODEL, ENGINE, WATERMARK, SERVER = "Model", "Engine", "Watermark", "Server"
SCALING, TIMEOUTS, LIMITS = "Scaling", "Timeouts", "Limits"

CHECK, FINGERPRINT, SECRET = Scope.CHECK, Scope.FINGERPRINT, Scope.SECRET
OVER_HTTP = Scope.SERVE_CONFIG
ON_RAY = OVER_HTTP | Scope.BATCH
ANYWHERE = ON_RAY | Scope.LLM
SHAPES_REQUESTS = ANYWHERE | Scope.PLANNING | FINGERPRINT
SERVE_ONLY = Scope(0)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Build one with `core.settings.configuration`, which checks the values.

    A setting is declared as `Annotated[type, heading, scopes]`, and its docstring is its help text.
    """

    model: Annotated[Text, MODEL, SHAPES_REQUESTS | CHECK] = DEFAULT_MODEL
    """A folder, a GGUF file, or a name on the Hugging Face hub: `org/repo`, or `org/repo:Q4_K_M` for GGUF."""
    revision: Annotated[Text | None, MODEL, SHAPES_REQUESTS | CHECK] = None
    """The hub's branch, tag or commit. It is resolved to a commit once, at startup."""
    served_model_name: Annotated[tuple[Text, ...], MODEL, ON_RAY] = ()
    """The model names that clients use. By default, `model`."""
    adapters: Annotated[dict[Text, Text], MODEL, ANYWHERE] = {}
    """LoRA adapters by name, each a PEFT folder or a name on the hub. A request picks one by `model`."""
    chat_template: Annotated[Text | None, MODEL, SHAPES_REQUESTS] = None
    """A Jinja template, or the path of one, in place of the model's own."""
    tool_format: Annotated[ToolFormatName, MODEL, SHAPES_REQUESTS] = "auto"
    """How the model writes tool calls. `auto` infers it from the chat template."""
    reasoning_start: Annotated[Text | None, MODEL, SHAPES_REQUESTS] = None
    """The text that opens reasoning, such as `<think>`. By default, the template's."""
    reasoning_end: Annotated[Text | None, MODEL, SHAPES_REQUESTS] = None
    """The text that closes reasoning, such as `</think>`. By default, the template's."""
    reasoning_share: Annotated[Share, MODEL, SHAPES_REQUESTS] = 0.8
    """The fraction of a chat reply's token limit that reasoning may use. 1 is no cap."""
    logit_bias_presets: Annotated[dict[str, dict[str, Any]], MODEL, SHAPES_REQUESTS] = {}
    """Named lists, each with `logit_bias` or `ban_scripts`. A request picks one by `logit_bias_preset`."""
    request_defaults: Annotated[dict[str, Any], MODEL, SHAPES_REQUESTS] = {}
    """Values for the fields that a request leaves out, such as `temperature`. They beat the model's own."""
    logprobs_mode: Annotated[LogprobsMode, MODEL, SHAPES_REQUESTS] = "raw_logprobs"
    """Whether a reply's logprobs are the model's own, or those it was sampled from. A request may choose."""
    unknown_fields: Annotated[Literal["refuse", "warn"], MODEL, ANYWHERE] = "refuse"
    """Whether an unknown request field gets a 400, or is only named in a response header."""
    exclude_input_in_output: Annotated[bool, MODEL, OVER_HTTP | FINGERPRINT] = False
    """Leave the prompt out of unstreamed replies on the Triton Inference Server routes."""
    expect_fingerprint: Annotated[Fingerprint | None, MODEL, ANYWHERE] = None
    """Refuse to start under any other `system_fingerprint`, so that no change of replies goes unnoticed."""

    device: Annotated[Literal["auto", "cpu", "cuda"], ENGINE, ANYWHERE | CHECK | FINGERPRINT] = "auto"
    """Where the model runs. `auto` prefers GPUs."""
    kernels: Annotated[KernelSet, ENGINE, ANYWHERE | CHECK | FINGERPRINT] = "auto"
    """The kernel set. `auto` is Numba on a CPU and Triton on a GPU."""
    dtype: Annotated[Dtype, ENGINE, ANYWHERE | CHECK | FINGERPRINT] = "auto"
    """The type in which weights are held. `auto` follows the checkpoint."""
    quantize: Annotated[Literal["int8", "int4"] | None, ENGINE, ANYWHERE | CHECK | FINGERPRINT] = None
    """Round an unquantized model's weights to 8 or 4 bits as they are loaded."""
    activations: Annotated[RoundingName, ENGINE, ANYWHERE | CHECK | FINGERPRINT] = "auto"
    """What a CPU rounds a matmul's inputs to. `auto` is `int8` for integer weights, else `float32`."""
    threads: Annotated[Positive | None, ENGINE, ANYWHERE | CHECK] = None
    """CPU threads of one engine, over all its shards. By default, one for each core."""
    tensor_parallel_size: Annotated[Positive, ENGINE, ON_RAY | CHECK] = 1
    """GPUs, or CPU processes, that one engine's model is split among. It changes no reply."""
    max_model_len: Annotated[ContextLength | None, ENGINE, SHAPES_REQUESTS | CHECK] = None
    """The most tokens in a prompt and its reply together. By default, the model's limit."""
    max_slots: Annotated[Positive | None, ENGINE, ANYWHERE] = None
    """Sequences that one engine runs at once (vLLM's `max_num_seqs`). The default depends on the device."""
    kv_cache_tokens: Annotated[Positive | None, ENGINE, ANYWHERE] = None
    """Tokens in one engine's KV cache, which a server takes at startup. By default it grows with use."""
    step_tokens: Annotated[Positive | None, ENGINE, ANYWHERE] = None
    """The most tokens in one step (vLLM's `max_num_batched_tokens`). The default depends on the device."""
    max_adapters: Annotated[Positive | None, ENGINE, ANYWHERE] = None
    """Adapters that one engine runs at once (vLLM's `max_loras`). Requests for others wait. By default, 8."""
    max_adapter_rank: Annotated[Rank, ENGINE, ANYWHERE] = 64
    """The largest rank of an adapter (vLLM's `max_lora_rank`). A GPU keeps room for it."""
    prefix_cache: Annotated[bool, ENGINE, ANYWHERE] = True
    """Reuse the KV pages of prompts that share a prefix."""
    speculate: Annotated[DraftCount, ENGINE, ANYWHERE] = 0
    """Draft tokens to verify in each step, for speculative decoding. 0 is off."""

    # SECRET, because it is easy to give the key itself in place of its file.
    watermark_key_file: Annotated[Text | None, WATERMARK, SHAPES_REQUESTS | SECRET] = None
    """A file with a decimal 64-bit key. It turns watermarking on."""
    watermark_algorithm: Annotated[WatermarkAlgorithm, WATERMARK, SHAPES_REQUESTS] = "gumbel"
    """`dual_key_gumbel` uses two keys, so that watermarked replies still vary with the seed."""
    watermark_alpha: Annotated[Probability, WATERMARK, SHAPES_REQUESTS] = 0.1
    """The probability that a token uses the second key."""
    watermark_context_width: Annotated[ContextWidth, WATERMARK, SHAPES_REQUESTS] = 4
    """How many preceding reply tokens (the context) are hashed with the key to watermark a token."""
    watermark_dedup: Annotated[Dedup, WATERMARK, SHAPES_REQUESTS] = "single_turn"
    """Skip a context already seen in the reply (`single_turn`), or in the reply or the prompt (`all`)."""
    watermark_history: Annotated[Positive | None, WATERMARK, SHAPES_REQUESTS] = 8192
    """How many positions `watermark_dedup` looks back. Null is all."""
    watermark_short_context: Annotated[Literal["skip", "pad"], WATERMARK, SHAPES_REQUESTS] = "skip"
    """A reply's first tokens lack a full context: leave them unmarked, or pad the context."""
    watermark_enforce: Annotated[bool, WATERMARK, ANYWHERE] = False
    """Refuse requests with `watermarking: false`."""
    watermark_detect_route: Annotated[bool, WATERMARK, OVER_HTTP] = False
    """Serve `/v1/watermark/detect`."""

    host: Annotated[Text, SERVER, SERVE_ONLY] = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every interface."""
    port: Annotated[Port, SERVER, SERVE_ONLY] = 8000
    """The port to listen on."""
    api_key: Annotated[tuple[Text, ...], SERVER, OVER_HTTP | SECRET] = ()
    """API keys. If any is set, every route but the health routes and the chat page requires one."""
    cors_origins: Annotated[tuple[Text, ...], SERVER, OVER_HTTP] = ()
    """Other sites whose pages may call the server from a browser, such as `http://localhost:3000`, or `*`."""
    admin_routes: Annotated[bool, SERVER, OVER_HTTP] = False
    """Serve the routes that load adapters, pause, and replace the weights."""
    admin_key: Annotated[tuple[Text, ...], SERVER, OVER_HTTP | SECRET] = ()
    """Keys for the admin routes. One is needed unless the server listens on loopback only."""
    admin_root: Annotated[Text | None, SERVER, OVER_HTTP] = None
    """The folder under which the admin routes may read adapters and weights. By default they read none."""
    ray_address: Annotated[Text | None, SERVER, Scope.BATCH] = None
    """A Ray cluster to join. By default, a private one is started."""
    metrics_port: Annotated[Port | None, SERVER, Scope.BATCH] = None
    """Serve the private cluster's Prometheus metrics on this port."""
    log_format: Annotated[LogFormat, SERVER, OVER_HTTP] = "text"
    """`json` makes each line of the log a flat JSON object."""

    replicas: Annotated[Positive | None, SCALING, ON_RAY] = None
    """Engine replicas. By default, as many as the GPUs can hold, or just one without GPUs."""
    min_replicas: Annotated[Count | None, SCALING, ON_RAY] = None
    """The fewest engine replicas when autoscaling. By default, 1."""
    max_replicas: Annotated[Positive | None, SCALING, ON_RAY] = None
    """The most engine replicas. It turns autoscaling on."""
    ingress_replicas: Annotated[Positive, SCALING, OVER_HTTP] = 1
    """Replicas of the HTTP frontend, which validates, tokenizes and streams."""
    max_ingress_replicas: Annotated[Positive | None, SCALING, OVER_HTTP] = None
    """Autoscale from `ingress_replicas` up to this many."""
    upscale_delay: Annotated[Seconds, SCALING, ON_RAY] = 10.0
    """Seconds of high load before a replica is added."""
    downscale_delay: Annotated[Seconds, SCALING, ON_RAY] = 300.0
    """Seconds of low load before a replica is removed."""
    max_surge_percent: Annotated[Percent, SCALING, OVER_HTTP] = 100
    """Extra engines that an update may start before it stops old ones. With no spare GPU, set it to 0."""
    message_rate: Annotated[Positive | None, SCALING, OVER_HTTP] = None
    """Messages a second that an engine sends over all its streams. By default, 40 on a CPU, 400 on a GPU."""
    bias_cache_bytes: Annotated[Positive, SCALING, ON_RAY] = 64 << 20
    """Memory for parsed `logit_bias` lists, in the shared cache and in that of each ingress."""

    stall_timeout: Annotated[Seconds, TIMEOUTS, ON_RAY] = 10.0
    """Seconds of silence from a replica before its streams fail over to another."""
    step_timeout: Annotated[Seconds, TIMEOUTS, ON_RAY] = 60.0
    """Seconds in one step before an engine counts as hung."""
    drain_timeout: Annotated[Seconds, TIMEOUTS, ON_RAY] = 20.0
    """Seconds that a stopping engine gets to finish its replies."""
    replica_timeout: Annotated[Seconds, TIMEOUTS, ON_RAY] = 300.0
    """Seconds that a request waits for a replica before a 503."""
    request_timeout: Annotated[Seconds | None, TIMEOUTS, OVER_HTTP] = 3600.0
    """Seconds that a request may take. Null is no limit."""

    max_queue: Annotated[Count, LIMITS, OVER_HTTP] = 256
    """Requests that may wait for a slot on each replica. More get a 429."""
    max_body_bytes: Annotated[Positive, LIMITS, ANYWHERE] = 16 << 20
    """Bytes in a request's body."""
    max_reply_bytes: Annotated[Positive, LIMITS, ON_RAY] = 256 << 20
    """Bytes in one HTTP response. For a client that does not read, all of them are buffered."""
    max_reply_logprobs: Annotated[Positive, LIMITS, ON_RAY] = 1 << 20
    """Logprobs that one request holds in memory, alternatives included. Each takes up to 400 bytes."""
    # The tokenizer takes up to 300 bytes of memory for each byte of text.
    max_text_bytes: Annotated[Positive, LIMITS, ANYWHERE] = 3 << 19
    """Bytes in one text to tokenize. A model with a long context allows 12 for each of its tokens."""
    max_prompt_tokens: Annotated[Positive, LIMITS, ON_RAY] = 4 << 20
    """Tokens in all prompts of one request. With `n` above 8, each counts `n` / 8 times."""
    max_json_depth: Annotated[Positive, LIMITS, ANYWHERE] = 64
    """Levels of nesting in a request's JSON."""
    max_sequences: Annotated[Positive, LIMITS, ON_RAY] = 1024
    """Sequences in one request: its prompts times `n`."""
    max_stop_strings: Annotated[Positive, LIMITS, ANYWHERE] = 64
    """Stop strings in one request."""
    max_bad_words: Annotated[Positive, LIMITS, ANYWHERE] = 4096
    """Bad words in one request."""
    max_string_bytes: Annotated[Positive, LIMITS, ANYWHERE] = 1024
    """Bytes in one stop string or bad word."""

    @property
    def names(self) -> tuple[str, ...]:
        """The served model's names. The first answers a request that gives none."""
        return self.served_model_name or (self.model,)
