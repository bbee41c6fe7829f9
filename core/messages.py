"""What goes into the engine and what comes out: token ids, with every default already resolved."""

from typing import Literal

from msgspec import Struct

MAX_TOP_LOGPROBS = 20
GREEDY_BELOW = 1e-5


class PackedBias(Struct, frozen=True):
    """A bias list in normal form: lists that mean the same are equal, digest included."""

    digest: bytes
    bans: bytes  # little-endian bitmask, padded to whole 32-bit words: bit t bans token t
    ids: bytes  # int32, ascending; none is banned
    values: bytes  # float32, one for each id


class Sampling(Struct, frozen=True, kw_only=True):
    """The settings that the sampler kernel reads."""

    temperature: float = 1.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repetition_scope: Literal["all", "reply"] = "all"
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    watermarking: bool = False


class Reasoning(Struct, frozen=True, kw_only=True):
    """How a reply's reasoning is marked, and how long it may be."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    opened: bool = False  # the prompt ends inside the reasoning
    max_tokens: int | None = None


class Request(Struct, frozen=True, kw_only=True):
    """One choice of one prompt. With the model, it decides the reply."""

    id: str
    prompt: tuple[int, ...]
    reply: tuple[int, ...] = ()  # the part of the reply that the caller already has
    seed: int
    max_tokens: int  # of the whole reply, and within the room left in the context
    min_tokens: int = 0
    sampling: Sampling = Sampling()
    bias: PackedBias | None = None  # presets, banned scripts and allowed ids are folded in
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True  # decides the text in which stop strings and bad words are sought
    bad_words: tuple[str, ...] = ()
    grammar: str | None = None  # in llguidance's form
    reasoning: Reasoning | None = None
    logprobs: int | None = None  # how many alternatives to report beside each reply token
    prompt_logprobs: int | None = None
    cache_salt: str | None = None


class Logprob(Struct, frozen=True, array_like=True):
    """One token under the model's raw distribution."""

    value: float
    rank: int  # 1 for the likeliest
    top: list[tuple[int, float]]  # likeliest first


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length"]
    matched: int | str | None = None  # the stop token or stop string; None for the model's own end token


class Failure(Struct, frozen=True):
    """A `RequestError` in transit."""

    message: str
    param: str | None = None
    status: int = 400


class Output(Struct, kw_only=True, omit_defaults=True):
    """What is new for one request. The last one has a `finish` or a `failure`."""

    id: str
    tokens: list[int] = []
    logprobs: list[Logprob] = []  # one for each token, if asked for
    prompt_logprobs: list[Logprob] = []  # from the prompt's second token; whole, in the first output
    finish: Finish | None = None
    failure: Failure | None = None
    watermarked: bool = False  # the key chose one of `tokens`
    cached_tokens: int = 0  # in the first output
    accepted_drafts: int = 0
    rejected_drafts: int = 0

    @property
    def last(self) -> bool:
        return self.finish is not None or self.failure is not None

    def extend(self, later: "Output") -> None:
        """Absorb the same request's next output."""
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish, self.failure = later.finish, later.failure
        self.watermarked |= later.watermarked
        self.accepted_drafts += later.accepted_drafts
        self.rejected_drafts += later.rejected_drafts


class EngineStats(Struct, frozen=True, kw_only=True):
    """What an engine holds now, and its totals since it started."""

    waiting: int
    slots_used: int
    slots: int
    pages_used: int
    pages: int
    bias_rows_used: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    preemptions: int
