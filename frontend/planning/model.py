"""The served model without its weights: tokenizer, chat template, names and sampling defaults."""

import logging
import time
from collections.abc import Mapping, Sequence
from functools import cache
from http import HTTPStatus

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.messages import GREEDY_BELOW, Sampling
from sameseed.core.settings import Settings
from sameseed.core.tokens.markers import find_markers
from sameseed.core.tokens.tokenizer import Tokenizer
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.core.watermark import read_keys
from sameseed.frontend.bias import BiasCombiner
from sameseed.frontend.body.wire import excerpt
from sameseed.frontend.chat.template import ChatTemplate
from sameseed.frontend.planning.defaults import RequestDefaults
from sameseed.frontend.planning.query import RequestOptions

logger = logging.getLogger(__name__)

_BYTES_FOR_A_TOKEN = 12  # three times what prose has, so that a text which fits the context is read
_NAMES_IN_AN_ERROR = 32


class ServedModel:
    """Raises `SetupError` for a template, preset, marker or key that cannot work."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, adapters: Mapping[str, str] = {}) -> None:
        self.settings = settings
        self.root = checkpoint.name
        self.config = checkpoint.config
        self.names = settings.names
        # Each adapter's digest, by name. Threads read it, so a change assigns a new mapping.
        self.adapters = adapters
        self.created = int(time.time())
        self.context_length = checkpoint.context_length(settings.max_model_len)
        self.max_text_bytes = max(settings.max_text_bytes, _BYTES_FOR_A_TOKEN * self.context_length)
        self.vocabulary = Vocabulary.of(checkpoint)
        self.tokenizer = Tokenizer(checkpoint.load_tokenizer(), checkpoint.config, self.vocabulary.size)
        self.template = ChatTemplate(self.tokenizer.pretrained, settings, checkpoint)
        self.markers = find_markers(self.template.source, self.vocabulary, settings)
        self.separator = self.template.traits.separator_after(self.markers.end) if self.markers else ""
        self.request_defaults = RequestDefaults(settings)
        self.generation = checkpoint.generation
        self.biases = BiasCombiner(self.vocabulary, settings.logit_bias_presets, self.generation.biases)
        self._has_key = bool(read_keys(settings))
        for warning in checkpoint.warnings():
            logger.warning(warning)

    def resolve_name(self, name: str | None, aliases: Sequence[str] = ()) -> str:
        """The name under which to answer a request for the model `name`."""
        self.adapter_of(name, aliases)
        return name or self.names[0]

    def adapter_of(self, name: str | None, aliases: Sequence[str] = ()) -> str | None:
        """The digest of the adapter that the model `name` is, or None for the base."""
        adapters = self.adapters
        if name and name in adapters:
            return adapters[name]
        if not name or name in self.names or name in aliases:
            return adapters.get(self.names[0])
        names = self.all_names
        listed = ", ".join(names[:_NAMES_IN_AN_ERROR]) + " and more" * (len(names) > _NAMES_IN_AN_ERROR)
        message = f"The model {excerpt(name)} is not served here. This server has {listed}."
        raise RequestError(message, "model", HTTPStatus.NOT_FOUND, "model_not_found")

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.names, *self.adapters]))

    def encode(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        """The tokenizer takes up to 300 times a text's size in memory, so a long text is refused."""
        if (size := len(text.encode())) > self.max_text_bytes:
            message = f"{field} comes to {size} bytes of text; the limit is {self.max_text_bytes}."
            raise RequestError(message, field, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        return self.tokenizer.encode(text, add_special_tokens)

    def check_ids(self, ids: Sequence[int], field: str) -> None:
        if ids and (highest := max(ids)) >= (size := self.vocabulary.size):
            raise RequestError(
                f"{field} has the id {highest}, outside the vocabulary of {size} tokens.", field
            )

    def sampling(self, options: RequestOptions) -> Sampling:
        values = self.generation.sampling | {
            name: value
            for name in Sampling.__struct_fields__
            if (value := getattr(options, name)) is not None
        }
        values["top_k"] = max(values.get("top_k", 0), 0)
        values["watermarking"] = self._uses_watermark(options.watermarking, values.get("temperature", 1))
        return Sampling(**values)

    def _uses_watermark(self, wanted: bool | None, temperature: float) -> bool:
        if wanted and not self._has_key:
            raise RequestError("watermarking needs a server with a watermark_key_file.", "watermarking")
        if wanted is False and self.settings.watermark_enforce:
            raise RequestError("watermarking cannot be switched off on this server.", "watermarking")
        marks = self._has_key and wanted is not False
        if marks and temperature < GREEDY_BELOW:
            _warn_once("Greedy replies carry no watermark: there is no draw for the key to decide.")
            return False
        return marks


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
