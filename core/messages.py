"""The engine's requests and outputs. They hold token ids, and every default is already resolved."""

from functools import cache, partial
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import fields

MAX_TOP_LOGPROBS = 20
GREEDY_BELOW = 1e-5  # a lower temperature means greedy decoding


class Growing(Struct, frozen=True):
    """It is pickled without its defaults. So an older replica can read one that uses no newer field."""

    def __reduce__(self) -> tuple[Any, ...]:
        defaults = _defaults_of(type(self))
        values = {name: getattr(self, name) for name in self.__struct_fields__}
        given = {
            name: value for name, value in values.items() if name not in defaults or value != defaults[name]
        }
        return partial(type(self), **given), ()


@cache
def _defaults_of(kind: type[Struct]) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind) if not field.required}


class PackedBias(Struct, frozen=True):
    """A `logit_bias` in canonical form: two lists with the same effect are equal, digest included."""

    digest: bytes
    bans: bytes  # little-endian bitmask, padded to whole 32-bit words: bit t bans token t
    ids: bytes  # int32, ascending; none is banned
    values: bytes  # float32, one for each id


class Sampling(Growing, frozen=True, kw_only=True):
    """The sampling parameters of a request, as the sampler kernel reads them."""

    temperature: float = 1.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repetition_scope: Literal["all", "reply"] = "all"
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    watermarking: bool = False


class Reasoning(Growing, frozen=True, kw_only=True):
    """The tokens that open and close a reply's reasoning, such as `<think>`, and its token budget."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    separator: str = ""  # the whitespace between `end` and the answer, which is part of neither
    header: tuple[int, ...] = ()  # opens the answer, with reasoning or without, and is not part of it
    opened: bool = False  # the prompt ends inside the reasoning
    max_tokens: int | None = None


class Request(Growing, frozen=True, kw_only=True):
    """One sequence to generate: one of a prompt's `n` choices. It and the model fully decide the reply."""

    id: str
    prompt: tuple[int, ...]
    reply: tuple[int, ...] = ()  # tokens generated earlier, when a reply is continued
    seed: int
    max_tokens: int  # counts the tokens in `reply` too, and always fits in the context
    min_tokens: int = 0
    sampling: Sampling = Sampling()
    bias: PackedBias | None = None  # includes presets, banned scripts and allowed ids
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # ascending
    ignore_eos: bool = False
    skip_special_tokens: bool = True  # also applies when matching stop strings and bad words
    bad_words: tuple[str, ...] = ()
    grammar: str | None = None  # in llguidance's format
    reasoning: Reasoning | None = None
    logprobs: int | None = None  # how many top logprobs to report for each reply token
    processed_logprobs: bool = False  # the reply's are of the distribution that it was sampled from
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    adapter: str | None = None  # the digest of a LoRA adapter that the engine has


class Logprob(Struct, frozen=True, array_like=True):
    """One token's logprob: from the model's own logits, unless the request has `processed_logprobs`."""

    value: float
    rank: int  # 1 for the likeliest
    top: list[tuple[int, float]]  # likeliest first; none has probability zero


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length"]
    matched: int | str | None = None  # the stop token or stop string; None for the model's EOS token


class Failure(Struct, frozen=True):
    """A `RequestError` as a message, which can be sent to another process."""

    message: str
    param: str | None = None
    status: int = 400


class Output(Struct, kw_only=True, omit_defaults=True):
    """What a request has produced since its previous output. Its last has a `finish` or a `failure`."""

    id: str
    tokens: list[int] = []
    logprobs: list[Logprob] = []  # one for each token, if asked for
    prompt_logprobs: list[Logprob] = []  # from the prompt's second token on; all in the first output
    finish: Finish | None = None
    failure: Failure | None = None
    watermarked: bool = False  # at least one of `tokens` was sampled with the watermark's noise
    cached_tokens: int = 0  # prompt tokens found in the prefix cache; only in the first output
    accepted_drafts: int = 0
    rejected_drafts: int = 0

    @property
    def last(self) -> bool:
        return self.finish is not None or self.failure is not None

    def extend(self, later: "Output") -> None:
        """Append the same request's next output to this one."""
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish, self.failure = later.finish, later.failure
        self.watermarked |= later.watermarked
        self.accepted_drafts += later.accepted_drafts
        self.rejected_drafts += later.rejected_drafts


class EngineStats(Struct, frozen=True, kw_only=True):
    """An engine's current load, and its counters since it started."""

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
