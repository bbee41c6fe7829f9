"""SGLang's /generate, and its descriptions of the model and the server."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.core.messages import Logprob
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json, event
from sameseed.frontend.dialects.base import Delivery, Dialect, as_prompts, refuse_options, reply_flags
from sameseed.frontend.dialects.logprobs import LogprobWriter, finite
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import (
    ALIASES,
    Count,
    CountOrOff,
    Query,
    RequestOptions,
    StructuredOutputs,
    TokenIds,
    TopLogprobs,
)
from sameseed.frontend.reply.answer import Answer, Choice, Segment

_ALIASES = ALIASES | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "lora_path": "model",  # despite its name, it holds the name of a loaded adapter
    "no_stop_trim": "include_stop_str_in_output",
}


class SGLangBody(Struct, frozen=True):
    text: str | list[str] | None = None
    input_ids: list[Count | TokenIds] | None = None
    rid: str | list[str] | None = None
    return_logprob: bool = False
    logprob_start_len: CountOrOff = -1
    top_logprobs_num: TopLogprobs = 0
    return_text_in_logprobs: bool = False
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None


class SGLang(Dialect):
    body_types = (SGLangBody, RequestOptions, Delivery)
    aliases = _ALIASES
    nested_field = "sampling_params"

    def _read(self, fields: Fields) -> None:
        self._take_delivery(fields)
        self._body = body = fields.take(SGLangBody)
        field, given = ("input_ids", body.input_ids) if body.text is None else ("text", body.text)
        if given is None or (body.text is not None and body.input_ids is not None):
            raise RequestError("Give either text or input_ids.", "text")
        prompts = as_prompts(given, field)
        if isinstance(body.rid, list) and len(body.rid) != len(prompts):
            raise RequestError(f"rid has {len(body.rid)} ids for {len(prompts)} prompts.", "rid")
        options = _with_logprobs(
            _with_constraint(fields.take(RequestOptions, max_tokens=128), body, fields), body
        )
        self.query = Query(prompts, options, field, allows_empty_reply=True)
        self._is_batch = prompts is given or options.n > 1
        self._names = LogprobWriter(self.model.vocabulary)

    def repeated_text(self, choice: Choice) -> str:
        rid = self._body.rid or ""
        return rid if isinstance(rid, str) else rid[choice.index // self.query.options.n]

    def whole(self, answer: Answer) -> Json | list[Json]:
        results = [self._result(answer, choice) for choice in answer.choices]
        return results if self._is_batch else results[0]

    def chunk(self, answer: Answer, choice: Choice, segment: Segment) -> bytes:
        return event(self._result(answer, choice) | ({"index": choice.index} if self._is_batch else {}))

    def _result(self, answer: Answer, choice: Choice) -> Json:
        so_far, request = choice.whole(), choice.request
        meta = {
            "id": self.repeated_text(choice) or answer.id,
            "finish_reason": _finish_reason(choice, so_far),
            "prompt_tokens": len(request.prompt) + len(request.reply),
            "completion_tokens": len(so_far.token_ids),
            "cached_tokens": choice.cached_tokens,
            "seed": request.seed,
            "system_fingerprint": answer.fingerprint,
        }
        if self._body.return_logprob:
            meta |= self._logprobs("input", *self._prompt_logprobs(choice))
            meta |= self._logprobs("output", so_far.token_ids, so_far.logprobs)
        result = {
            "text": so_far.text,
            "output_ids": so_far.token_ids,
            "meta_info": meta | reply_flags(choice),
        }
        return result | ({"prompt_token_ids": request.prompt} if self.query.options.return_token_ids else {})

    def _prompt_logprobs(self, choice: Choice) -> tuple[Sequence[int], list[Logprob | None]]:
        """The prompt from `logprob_start_len` on. As in SGLang, the first of those tokens has no value."""
        start = self._body.logprob_start_len
        tokens = choice.request.prompt[start:]
        return tokens, [None, *choice.prompt_logprobs[start:]][: len(tokens)]

    def _logprobs(self, side: str, tokens: Sequence[int], logprobs: Sequence[Logprob | None]) -> Json:
        pairs = zip(tokens, logprobs, strict=True)
        written: Json = {
            f"{side}_token_logprobs": [self._entry(token, lp.value if lp else None) for token, lp in pairs]
        }
        if self._body.top_logprobs_num:
            written[f"{side}_top_logprobs"] = [
                lp and [self._entry(*top) for top in lp.top] for lp in logprobs
            ]
        return written

    def _entry(self, token: int, value: float | None) -> tuple[float | None, int, str | None]:
        text = self._names.name(token) if self._body.return_text_in_logprobs else None
        return None if value is None else finite(value), token, text


def model_info(model: ServedModel) -> Json:
    return {
        "model_path": model.root,
        "served_model_name": model.names[0],
        "tokenizer_path": model.root,
        "is_generation": True,
        "model_type": model.config.get("model_type"),
        "architectures": model.config.get("architectures"),
    }


def server_info(model: ServedModel) -> Json:
    """The settings that SGLang has too, under its names. Null is a default that an engine chooses."""
    settings = model.settings
    return model_info(model) | {
        "context_length": model.context_length,
        "max_req_input_len": model.context_length - 1,
        "max_running_requests": settings.max_slots,
        "max_total_tokens": settings.kv_cache_tokens,
        "chunked_prefill_size": settings.step_tokens,
        "disable_radix_cache": not settings.prefix_cache,
        "enable_deterministic_inference": True,
        "dp_size": settings.replicas,
        "tp_size": settings.tensor_parallel_size,
        "internal_states": [],
        "version": version("sameseed"),
    }


def _with_constraint(options: RequestOptions, body: SGLangBody, fields: Fields) -> RequestOptions:
    given = [name for name in ("json_schema", "regex", "ebnf") if getattr(body, name) is not None]
    if not given:
        return options
    if len(given) > 1 or options.structured_outputs:
        raise RequestError("Give only one of json_schema, regex, ebnf and structured_outputs.", given[0])
    fields.record_spelling("structured_outputs", given[0])
    constraint = StructuredOutputs(json=body.json_schema, regex=body.regex, grammar=body.ebnf)
    return replace(options, structured_outputs=constraint)


def _with_logprobs(options: RequestOptions, body: SGLangBody) -> RequestOptions:
    refuse_options(options, "logprobs", "prompt_logprobs")
    if body.return_logprob:
        of_prompt = body.top_logprobs_num if body.logprob_start_len >= 0 else None
        return replace(options, logprobs=body.top_logprobs_num, prompt_logprobs=of_prompt)
    if body.top_logprobs_num:
        raise RequestError("top_logprobs_num needs return_logprob to be true.", "top_logprobs_num")
    return options


def _finish_reason(choice: Choice, so_far: Segment) -> Json | None:
    if choice.finish is None:
        return None
    if choice.finish.reason == "length":
        return {"type": "length", "length": choice.request.max_tokens}
    last_token = (*choice.request.reply, *so_far.token_ids)[-1]
    return {"type": "stop", "matched": last_token if choice.stop_reason is None else choice.stop_reason}
