"""`Query`, the common form of a request. Every dialect, and `LLM`, translates its input into one."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

from sameseed.core.messages import MAX_TOP_LOGPROBS
from sameseed.core.settings.settings import LogprobsMode
from sameseed.frontend.chat.conversation import Conversation

# The sampler works in float32, which must hold these numbers and their inverses.
_HUGE, _TINY = 1e30, 1e-30

Count = Annotated[int, Meta(ge=0, lt=2**31)]
CountOrOff = Annotated[int, Meta(ge=-1, lt=2**31)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenIds = list[Count]
Prompt = str | TokenIds | Conversation

ALIASES = {"max_completion_tokens": "max_tokens", "thinking_token_budget": "reasoning_max_tokens"}


class NamedSchema(Struct, frozen=True):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # refuse the schema unless all of it can be enforced


class ResponseFormat(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, frozen=True, forbid_unknown_fields=True):
    """Give exactly one of these fields."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None


class RequestOptions(Struct, frozen=True, kw_only=True):
    """The fields that every dialect takes. Where the default is null, the model or the server decides."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: int | None = None

    temperature: Annotated[float, Meta(ge=0, le=_HUGE)] | None = None
    top_k: CountOrOff | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=_TINY, le=_HUGE)] | None = None
    repetition_scope: Literal["all", "reply"] = "all"
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    watermarking: bool | None = None

    logit_bias: Raw = field(default_factory=Raw)  # unparsed, so that a long list is cached by its bytes
    logit_bias_preset: str | None = None
    ban_scripts: Annotated[list[str], Meta(max_length=256)] = []
    allowed_token_ids: TokenIds | None = None
    bad_words: str | list[str] = []
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    stop: str | list[str] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    completion_token_ids: TokenIds = []
    reasoning_max_tokens: CountOrOff | None = None

    logprobs: TopLogprobs | None = None
    logprobs_mode: LogprobsMode | None = None
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: CountOrOff | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None


class Query(Struct, frozen=True):
    prompts: list[Prompt]
    options: RequestOptions
    prompt_field: str = "prompt"  # the request field that errors about a prompt name
    allows_empty_reply: bool = False  # max_tokens may be 0
    adapter: str | None = None  # a digest, from `ServedModel.adapter_of`

    @property
    def conversation(self) -> Conversation | None:
        """The first prompt, if this is a chat. Any others differ from it only in their messages."""
        return self.prompts[0] if isinstance(self.prompts[0], Conversation) else None

    @property
    def may_have_grammar(self) -> bool:
        options, conversation = self.options, self.conversation
        return bool(
            options.response_format or options.structured_outputs or (conversation and conversation.tools)
        )
