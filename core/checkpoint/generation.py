"""What a model's generation_config.json asks for: the part that we apply, and the names of the rest."""

import math
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from sameseed.core.checkpoint.fields import Count, EndTokens, NotNegative, TokenId
from sameseed.core.checkpoint.files import CONFIG, GENERATION_CONFIG, Json, checked, read_json

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The fields that change transformers' output and that we cannot apply, with the value at which each is off.
_UNSUPPORTED: Json = {
    "do_sample": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": [],
    "constraints": [],
    "token_healing": False,
    "max_time": None,
    "watermarking_config": None,
    "assistant_ensemble_weight": None,
}
# Older versions of transformers wrote their own defaults into config.json. They are not the model's wishes.
_WRITTEN_BY_DEFAULT: Json = {
    "do_sample": False,
    "max_length": 20,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "repetition_penalty": 1,
}

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Phrase = Annotated[list[TokenId], Meta(min_length=1)]


class _Fields(Struct):
    eos_token_id: EndTokens = None
    temperature: NotNegative | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-30, le=1e30)] | None = None
    suppress_tokens: list[TokenId] = []
    bad_words_ids: list[_Phrase] = []
    sequence_bias: list[tuple[_Phrase, Annotated[float, Meta(le=1e30)]]] = []
    stop_strings: str | list[str] = []
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_new_tokens: Count | None = None
    max_length: Count = 0
    min_length: Count = 0


class GenerationConfig(Struct, frozen=True, kw_only=True):
    file: str  # where the fields came from
    end_tokens: list[int]
    sampling: Json
    biases: dict[int, float]  # by token; -inf bans it
    stop: tuple[str, ...]
    max_new_tokens: int | None
    min_new_tokens: int | None
    max_length: int  # the two lengths count the prompt too, and 0 is off
    min_length: int
    ignored: list[str]

    def max_tokens(self, prompt_length: int) -> int | None:
        return self.max_new_tokens or max(self.max_length - prompt_length, 0) or None

    def min_tokens(self, prompt_length: int) -> int:
        return max(self.min_length - prompt_length, 0) if self.min_new_tokens is None else self.min_new_tokens

    def beyond_sampling(self, context: int) -> Json:
        """All that can change a reply, other than the end tokens and generation_config.json's sampling."""
        limit = self.max_new_tokens or self.max_length
        found = {
            "sampling": self.file == CONFIG and self.sampling,
            "biases": self.biases,
            "stop": self.stop,
            "max": 0 < limit < context and limit,
            "min": self.min_tokens(1),
        }
        return {name: value for name, value in found.items() if value}


def read_generation(folder: Path, config: Json) -> GenerationConfig:
    """Like transformers, this reads the same fields in `config` if there is no generation_config.json."""
    path = folder / GENERATION_CONFIG
    given = read_json(path)
    if not path.exists():
        path = folder / CONFIG
        given = (config.get("text_config") or {}) | config
        given = {name: value for name, value in given.items() if value != _WRITTEN_BY_DEFAULT.get(name)}
    return generation_of(given, path)


def generation_of(given: Json, path: Path) -> GenerationConfig:
    given = {name: _whole_as_int(value) for name, value in given.items() if value is not None}
    fields = checked(given, _Fields, path)
    if fields.max_length == _WRITTEN_BY_DEFAULT["max_length"]:
        fields.max_length = 0

    end_tokens = listed(fields.eos_token_id)
    # As in transformers, bad_words_ids cannot ban an end token.
    bad_words = [phrase for phrase in fields.bad_words_ids if len(phrase) > 1 or phrase[0] not in end_tokens]
    biases = {phrase[0]: bias for phrase, bias in fields.sequence_bias if len(phrase) == 1 and bias}
    bans = [*fields.suppress_tokens, *(phrase[0] for phrase in bad_words if len(phrase) == 1)]
    phrases = {"bad_words_ids": bad_words, "sequence_bias": [phrase for phrase, _ in fields.sequence_bias]}
    return GenerationConfig(
        file=path.name,
        end_tokens=end_tokens,
        sampling={name: getattr(fields, name) for name in _SAMPLING if name in given},
        biases=biases | dict.fromkeys(bans, -math.inf),
        stop=tuple(filter(None, listed(fields.stop_strings))),
        max_new_tokens=fields.max_new_tokens,
        min_new_tokens=fields.min_new_tokens,
        max_length=fields.max_length,
        min_length=fields.min_length,
        ignored=[name for name, off in _UNSUPPORTED.items() if given.get(name, off) != off]
        + [f"{name} of several tokens" for name in phrases if any(len(each) > 1 for each in phrases[name])],
    )


def _whole_as_int(value: Any) -> Any:
    """Some tools write 4096 as 4096.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def listed(value: Any) -> list[Any]:
    """For the fields that hold one value or a list."""
    return [] if value is None else value if isinstance(value, list) else [value]
