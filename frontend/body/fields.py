"""Reading a body's fields, so that each one either works or is refused by name.

A field is implemented if one of a dialect's body types declares it. `OTHER_FIELDS` says what happens to every
other field that OpenAI, Anthropic, vLLM, SGLang or Triton defines.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from sameseed.core.errors import RequestError
from sameseed.core.settings import Settings
from sameseed.frontend.body import wire
from sameseed.frontend.body.hints import did_you_mean

Body = TypeVar("Body", bound=Struct)

# The structure check skips logit_bias: its parser refuses nesting, and a cached list must not be rescanned.
_UNSCANNED = "logit_bias"
# A field may hold one string, array or object for this many bytes of max_body_bytes. Parsing millions of
# tiny ones would hold the GIL for seconds.
_BYTES_FOR_A_PART = 64


@dataclass(frozen=True)
class Inert:
    """Accepted with any value, since it cannot affect the reply."""


@dataclass(frozen=True)
class Neutral:
    """Accepted only at the value that switches its feature off."""

    value: Any


@dataclass(frozen=True)
class Refused:
    reason: str


def _each(names: str, rule: Inert | Neutral | Refused) -> dict[str, Inert | Neutral | Refused]:
    return dict.fromkeys(names.split(), rule)


OTHER_FIELDS = {
    **_each("user metadata store service_tier safety_identifier request_id session_id", Inert()),
    **_each("prompt_cache_key prompt_cache_retention prompt_cache_options storage_routing", Inert()),
    **_each("pad_id log_metrics return_mm_kwargs", Inert()),
    **_each("cache_control speed inference_geo diagnostics user_profile_id workspace_id", Inert()),
    **_each("betas anthropic_beta anthropic_version billing_policy server_timeout_minutes", Inert()),
    **_each("fallbacks fallback_credit_token", Inert()),
    **_each("best_of num_beams beam_width num_return_sequences length_penalty len_penalty", Neutral(1)),
    **_each("priority routed_experts_prompt_start no_repeat_ngram_size", Neutral(0)),
    **_each(
        "use_beam_search early_stopping background return_token_offsets return_prompt_text", Neutral(False)
    ),
    **_each("return_hidden_states return_routed_experts return_perf_metrics", Neutral(False)),
    **_each("return_log_probs return_context_logits return_generation_logits", Neutral(False)),
    **_each("vllm_xargs mm_processor_kwargs media_io_kwargs custom_params", Neutral({})),
    "spaces_between_special_tokens": Neutral(True),
    "modalities": Neutral(["text"]),
    "verbosity": Neutral("medium"),
    "suffix": Neutral(""),
    **_each("logits_processors mcp_servers", Neutral([])),
    **_each("functions function_call", Refused("use tools and tool_choice")),
    **_each("guided_json guided_regex guided_choice guided_grammar", Refused("use structured_outputs")),
    **_each("guided_decoding_backend guided_whitespace_pattern", Refused("use structured_outputs")),
    **_each("structural_tag", Refused("use tools, or a grammar")),
    **_each("logprob_token_ids token_ids_logprob", Refused("only the likeliest tokens can be reported")),
    **_each("audio image image_data video_data audio_data", Refused("this server handles text only")),
    **_each("prompt_embeds input_embeds", Refused("send text or token ids")),
    **_each("embedding_bias_words embedding_bias_weights", Refused("use logit_bias")),
    **_each(
        "previous_response_id conversation context_management session_params compaction thread resumption",
        Refused("this server stores nothing, so send the whole conversation"),
    ),
    **_each(
        "web_search_options moderation access_programs max_tool_calls background_options container",
        Refused("this server runs no tools or services of its own"),
    ),
    **_each("kv_transfer_params ec_transfer_params", Refused("a reply is computed on one replica")),
    "lora_path": Refused("give an adapter's name as model"),
    "custom_logit_processor": Refused("this server runs its one model unchanged"),
    "chat_template": Refused("the template is a server setting"),
    "prediction": Refused("drafts come from the prompt, with the server setting speculate"),
    "repetition_detection": Refused("use penalties and max_tokens"),
    "prompt": Refused("this route has no stored prompts, and takes its text in another field"),
    "stop_regex": Refused("use stop"),
}


class Fields:
    """One body's unparsed fields. A dialect removes its own with `take`, and `finish` checks the rest."""

    def __init__(self, body: bytes, settings: Settings, server_defaults: Mapping[str, Any] = {}) -> None:
        self._settings, self._server_defaults = settings, server_defaults
        self._values = wire.split_object(body)
        self._spellings: dict[str, str] = {}  # our name -> the client's
        self._known: set[str] = set()
        self._lifted: set[str] = set()  # in the client's spelling

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def lift(self, name: str) -> None:
        """Treat the fields of the object `name` as if they were at the top level."""
        self._known.add(name)
        if (nested := self._values.pop(name, None)) is not None:
            for inner, value in wire.split_object(nested, name).items():
                self._put(inner, value, inner)
                self._lifted.add(inner)

    def rename(self, aliases: Mapping[str, str]) -> None:
        """Accept each key of `aliases` as another spelling of its value."""
        self._known.update(aliases)
        for theirs in [name for name in self._values if name in aliases]:
            self._put(aliases[theirs], self._values.pop(theirs), self._spellings.get(theirs, theirs))

    def add(self, name: str, value: Any, spelling: str) -> None:
        """Go on as if the body had our field `name`, which the dialect has translated from `spelling`."""
        self._put(name, Raw(wire.encode(value)), spelling)

    def take(self, body_type: type[Body], **defaults: Any) -> Body:
        """Remove and check the fields that `body_type` declares. `defaults` yield to the server's."""
        decoders = _decoders(body_type)
        self._known.update(decoders)
        defaults |= {name: value for name, value in self._server_defaults.items() if name in decoders}
        values = defaults | {name: self._decode(name, decoders[name]) for name in decoders if name in self}
        for name in _required(body_type):
            if name not in values:
                raise RequestError(f"{name} is required.", name)
        return body_type(**values)

    def suggest(self, name: str) -> None:
        """Let the error for an unknown field suggest `name` too, though it is read elsewhere."""
        self._known.add(name)

    def record_spelling(self, name: str, spelling: str) -> None:
        """Note that our field `name` came from the client's field `spelling`, which errors must name."""
        self._spellings[name] = self._spellings.get(spelling, spelling)

    @contextmanager
    def errors_in_client_spelling(self) -> Iterator[None]:
        """Make a `RequestError` name its field as the client spelled it."""
        try:
            yield
        except RequestError as error:
            if error.param is None or error.param not in self._spellings:
                raise
            spelling = self._spellings[error.param]
            message = error.message.replace(error.param, spelling, 1)
            raise RequestError(message, spelling, error.status, error.code) from None

    def finish(self) -> list[str]:
        """Accept or refuse each field that is left. Under `unknown_fields: warn`, return the unknown ones."""
        unknown = []
        for name in list(self._values):
            spelling = self._spellings.get(name, name)
            self._check_structure(name)
            match OTHER_FIELDS.get(name):
                case Neutral(value) if self._decode(name, _ANY) != value:
                    only = wire.encode(value).decode()
                    raise RequestError(f"{spelling} is supported only as {only}.", spelling)
                case Refused(reason):
                    raise RequestError(f"{spelling} is not supported: {reason}.", spelling)
                case None if self._settings.unknown_fields == "refuse":
                    raise self._unknown(spelling)
                case None:
                    unknown.append(spelling)
        return unknown

    def _put(self, name: str, value: Raw, spelling: str) -> None:
        if self._values.setdefault(name, value) != value:
            other = self._spellings.get(name, name)
            raise RequestError(f"{spelling} and {other} are one setting, and have two values.", spelling)
        self._spellings[name] = spelling

    def _check_structure(self, name: str) -> None:
        if name != _UNSCANNED:
            settings, spelling = self._settings, self._spellings.get(name, name)
            max_depth = settings.max_json_depth - (spelling in self._lifted)
            max_parts = max(settings.max_body_bytes // _BYTES_FOR_A_PART, 1 << 16)
            wire.check_structure(bytes(self._values[name]), spelling, max_depth, max_parts)

    def _decode(self, name: str, decoder: msgspec.json.Decoder[Any]) -> Any:
        spelling = self._spellings.get(name, name)
        self._check_structure(name)
        try:
            return decoder.decode(self._values.pop(name))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            problem, _, path = str(error).partition(" - at `$")
            raise RequestError(f"{spelling}{path.rstrip('`')}: {problem[:200]}.", spelling) from None

    def _unknown(self, name: str) -> RequestError:
        message = f"Unknown field {wire.excerpt(name)}. {did_you_mean(name, self._known)}"
        return RequestError(message.rstrip(), name[:80])


_ANY = msgspec.json.Decoder()


@cache
def _decoders(body_type: type[Struct]) -> dict[str, msgspec.json.Decoder[Any]]:
    return {field.name: msgspec.json.Decoder(field.type) for field in msgspec.structs.fields(body_type)}


@cache
def _required(body_type: type[Struct]) -> list[str]:
    return [field.name for field in msgspec.structs.fields(body_type) if field.required]
