"""The routes that need no engine: the model list, vLLM's tokenizer routes, and the watermark detector."""

from http import HTTPStatus

from msgspec import Struct

from sameseed.core.errors import RequestError
from sameseed.core.watermark import Detection, Detector
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.body.wire import Json
from sameseed.frontend.chat.conversation import Conversation
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.planning.query import TokenIds


class TokenizeBody(Struct, frozen=True):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Struct, frozen=True):
    tokens: TokenIds
    model: str | None = None


class DetectBody(Struct, frozen=True):
    model: str | None = None
    text: str | None = None
    token_ids: TokenIds | None = None


def model_card(name: str, model: ServedModel) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "sameseed",
        "root": model.root,
        "max_model_len": model.context_length,
    } | ({} if name in model.names else {"parent": model.names[0]})


def model_list(model: ServedModel) -> Json:
    return {"object": "list", "data": [model_card(name, model) for name in model.all_names]}


def tokenize(fields: Fields, model: ServedModel) -> Json:
    body = fields.take(TokenizeBody)
    model.resolve_name(body.model)
    if (body.prompt is not None) == ("messages" in fields):
        raise RequestError("Give either prompt or messages.", "prompt")
    if body.prompt is not None:
        ids = model.encode(body.prompt, body.add_special_tokens is not False, "prompt")
    else:
        ids = encode_chat(fields.take(Conversation), bool(body.add_special_tokens), model)
    names = model.tokenizer.pretrained.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": model.context_length, "tokens": ids, "token_strs": names}


def encode_chat(conversation: Conversation, add_special_tokens: bool, model: ServedModel) -> list[int]:
    text = model.template.render(model.request_defaults.complete_chat(conversation), "messages")
    return model.encode(text, add_special_tokens, "messages")


def detokenize(fields: Fields, model: ServedModel) -> Json:
    body = fields.take(DetokenizeBody)
    model.resolve_name(body.model)
    _check_count(len(body.tokens), model.max_text_bytes, "ids", "tokens")
    model.check_ids(body.tokens, "tokens")
    pieces = model.vocabulary.pieces
    size = sum(len(pieces[token]) for token in body.tokens)
    _check_count(size, model.settings.max_body_bytes, "bytes of text", "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens)}


def tokenizer_info(model: ServedModel) -> Json:
    tokenizer = model.tokenizer.pretrained
    return {
        "tokenizer_class": type(tokenizer).__name__,
        **{name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "unk_token", "pad_token")},
        "model_max_length": model.context_length,
        "chat_template": model.template.source,
    }


def detect(fields: Fields, model: ServedModel, detector: Detector) -> Detection:
    body = fields.take(DetectBody)
    model.resolve_name(body.model)
    if (body.text is None) == (body.token_ids is None):
        raise RequestError("Give either text or token_ids.", "text")
    ids = body.token_ids or model.encode(body.text or "", False, "text")
    # The detector copies each token's context.
    most = model.max_text_bytes * 4 // max(model.settings.watermark_context_width, 4)
    _check_count(len(ids), most, "ids", "token_ids" if body.token_ids else "text")
    model.check_ids(ids, "token_ids")
    return detector.detect(ids)


def _check_count(count: int, limit: int, unit: str, field: str) -> None:
    if count > limit:
        message = f"{field} comes to {count} {unit}; the limit is {limit}."
        raise RequestError(message, field, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
