"""Triton Inference Server's generate extension, with the fields of its TensorRT-LLM models."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.frontend.body.fields import OTHER_FIELDS, Fields
from sameseed.frontend.body.wire import Json, event, excerpt
from sameseed.frontend.dialects.base import Delivery, Dialect, refuse_options, reply_flags
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import ALIASES, Query, RequestOptions, StructuredOutputs
from sameseed.frontend.reply.answer import Answer, Choice, Segment

MODEL_VERSION = "1"

_STOCK_NAMES = ("ensemble", "tensorrt_llm", "tensorrt_llm_bls")
_ALIASES = ALIASES | {
    "streaming": "stream",
    "stop_words": "stop",
    "random_seed": "seed",
    "min_length": "min_tokens",
    "exclude_input_from_output": "exclude_input_in_output",
}


class TritonBody(Struct, frozen=True):
    text_input: str
    id: str | None = None
    end_id: int | None = None
    exclude_input_in_output: bool | None = None
    accumulate_tokens: bool = False
    return_finish_reason: bool = False
    return_stop_reason: bool = False
    guided_decoding_guide_type: Literal["", "json", "json_schema", "regex", "ebnf_grammar"] = ""
    guided_decoding_guide: str = ""


_NAMES = (*_ALIASES, *RequestOptions.__struct_fields__, *TritonBody.__struct_fields__, *OTHER_FIELDS)
_SPELLINGS = _ALIASES | {f"sampling_param_{name}": _ALIASES.get(name, name) for name in _NAMES}


class Triton(Dialect):
    body_types = (TritonBody, RequestOptions, Delivery)
    aliases = _SPELLINGS
    nested_field = "parameters"

    def __init__(self, fields: Fields, model: ServedModel, name: str, stream: bool) -> None:
        self._name, self._is_stream_route = name, stream
        super().__init__(fields, model)

    def _read(self, fields: Fields) -> None:
        delivery = fields.take(Delivery, stream=self._is_stream_route)
        self.model.resolve_name(delivery.model, _STOCK_NAMES)
        if delivery.stream and not self._is_stream_route:
            raise RequestError("stream needs the route generate_stream.", "stream")
        self._in_one_event = not delivery.stream
        self.delivery = replace(delivery, stream=self._is_stream_route)
        self._body = fields.take(TritonBody)
        # The default seed is fixed, so that generate and generate_stream give the same reply.
        options = _with_tensorrt_sampling(fields.take(RequestOptions, seed=0))
        refuse_options(options, "n", "logprobs", "prompt_logprobs")
        self.query = Query([self._body.text_input], self._with_guide(self._with_end(options)), "text_input")

    @property
    def model_name(self) -> str:
        """The path names the model. Under a stock name, the body may."""
        return super().model_name if self._is_stock(self._name) else self._name

    def _is_stock(self, name: str) -> bool:
        return name in _STOCK_NAMES and name not in self.model.all_names

    def _adapter(self) -> str | None:
        adapter, in_body = self.model.adapter_of(self.model_name, _STOCK_NAMES), self.delivery.model
        if in_body and not self._is_stock(in_body) and self.model.adapter_of(in_body) != adapter:
            raise RequestError(f"model is {excerpt(in_body)}, but the path names another.", "model")
        return adapter

    def whole(self, answer: Answer) -> Json:
        choice, excluded = answer.choices[0], self._body.exclude_input_in_output
        if excluded is None:
            excluded = self.model.settings.exclude_input_in_output
        return self._result(answer, choice, choice.whole(), "" if excluded else self._echo(choice))

    def chunk(self, answer: Answer, choice: Choice, segment: Segment) -> bytes:
        if self._in_one_event and not segment.last:
            return b""
        cumulative = self._in_one_event or self._body.accumulate_tokens
        return event(self._result(answer, choice, choice.whole() if cumulative else segment))

    def closing(self, answer: Answer) -> bytes:
        return b""

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return {"error": error.message}

    def _result(self, answer: Answer, choice: Choice, segment: Segment, echo: str = "") -> Json:
        body = self._body
        result: Json = {} if body.id is None else {"id": body.id}
        result |= {
            "model_name": self._name,
            "model_version": MODEL_VERSION,
            "text_output": echo + segment.text,
        }
        if segment.first:
            result |= {"seed": choice.request.seed, "system_fingerprint": answer.fingerprint}
        if self.query.options.return_token_ids:
            result["token_ids"] = segment.token_ids
            result |= {"prompt_token_ids": choice.request.prompt} if segment.first else {}
        if segment.last:
            result |= reply_flags(choice)
            result |= {"finish_reason": choice.finish_reason} if body.return_finish_reason else {}
            result |= {"stop_reason": choice.stop_reason} if body.return_stop_reason else {}
        return result

    def _with_end(self, options: RequestOptions) -> RequestOptions:
        if (end := self._body.end_id) is None or end in self.model.vocabulary.end_tokens:
            return options
        if 0 <= end < self.model.vocabulary.size:
            return replace(options, stop_token_ids=[*options.stop_token_ids, end])
        return replace(options, ignore_eos=True)  # in Triton, an id such as -1 means no end token

    def _with_guide(self, options: RequestOptions) -> RequestOptions:
        kind, guide = self._body.guided_decoding_guide_type, self._body.guided_decoding_guide
        if not kind and not guide:
            return options
        if not kind or options.structured_outputs or (kind == "json" and guide):
            message = "guided_decoding_guide needs a type that takes a guide, and no other format."
            raise RequestError(message, "guided_decoding_guide")
        self.fields.record_spelling("structured_outputs", "guided_decoding_guide")
        constraint = {
            "json": StructuredOutputs(json_object=True),
            "json_schema": StructuredOutputs(json=guide),
            "regex": StructuredOutputs(regex=guide),
            "ebnf_grammar": StructuredOutputs(grammar=guide),
        }[kind]
        return replace(options, structured_outputs=constraint)


def _with_tensorrt_sampling(options: RequestOptions) -> RequestOptions:
    """TensorRT-LLM is greedy unless it is asked to sample, and beside a top-k its `top_p` of 0 means off."""
    if options.temperature is options.top_k is options.top_p is options.min_p is None:
        return replace(options, temperature=0)
    return replace(options, top_p=1) if options.top_p == 0 and (options.top_k or 0) > 0 else options


def resolve_model(path: str, model: ServedModel) -> str:
    """The name in `{name}[/versions/{n}]`. A name may hold slashes."""
    name, versioned, number = path.rpartition("/versions/")
    if not versioned or path in model.all_names:
        return model.resolve_name(path, _STOCK_NAMES)
    if number != MODEL_VERSION:
        raise RequestError(
            f"There is no version {excerpt(number)}, only {MODEL_VERSION}.", status=HTTPStatus.NOT_FOUND
        )
    return model.resolve_name(name, _STOCK_NAMES)


def server_metadata() -> Json:
    return {"name": "sameseed", "version": version("sameseed"), "extensions": ["generate"]}


def model_metadata(name: str) -> Json:
    return {
        "name": name,
        "versions": [MODEL_VERSION],
        "platform": "sameseed",
        "inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1]}],
        "outputs": [{"name": "text_output", "datatype": "BYTES", "shape": [1]}],
    }
