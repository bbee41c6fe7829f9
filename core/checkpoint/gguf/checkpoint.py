"""A GGUF model as a `Checkpoint`. The files beside it, such as a config.json, are never read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from sameseed.core.checkpoint.checkpoint import Checkpoint
from sameseed.core.checkpoint.fields import DeclaredTokens, TokenizerFields
from sameseed.core.checkpoint.files import Json, checked, one_line
from sameseed.core.checkpoint.generation import GenerationConfig, generation_of
from sameseed.core.checkpoint.gguf.architectures import architecture_of
from sameseed.core.checkpoint.gguf.config import config_of
from sameseed.core.checkpoint.gguf.header import DENSE_TYPES
from sameseed.core.checkpoint.gguf.parts import Parts, content_hash, download, on_disk, on_hub
from sameseed.core.checkpoint.gguf.tokenizer import StoredTokenizer, build_tokenizer, read_tokenizer
from sameseed.core.checkpoint.pretrained_tokenizer import PretrainedTokenizer
from sameseed.core.errors import SetupError

_TEMPLATE = "tokenizer.chat_template"
# The keys under `general.sampling`, with their names in generation_config.json.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# The keys that are not applied, with the values under which that changes nothing.
_UNAPPLIED = {
    "general.sampling.mirostat": (0,),
    "general.sampling.xtc_probability": (0,),
    "general.sampling.penalty_last_n": (-1,),
    "{architecture}.rope.scaling.yarn_attn_factor": (),
}


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    parts: Parts = field(repr=False, compare=False)
    stored_tokenizer: StoredTokenizer = field(repr=False, compare=False)
    hub_file: str | None  # its name in the repository, whose other files have the same revision

    @property
    def identity(self) -> str:
        return f"{self.revision}:{self.hub_file}" if self.hub_file else self.revision

    @property
    def path(self) -> Path:
        return self.parts.paths[0]

    @property
    def architecture(self) -> str:
        return architecture_of(self.parts.header, self.path)

    def is_quantized(self) -> bool:
        return any(tensor.type not in DENSE_TYPES for tensor in self.parts.header.tensors.values())

    def weight_files(self) -> list[Path]:
        return list(self.parts.paths)

    def tokenizer_fields(self) -> TokenizerFields:
        return self._converted_tokenizer()

    def declared_tokens(self) -> DeclaredTokens:
        return msgspec.convert(self.stored_tokenizer.named_tokens(), DeclaredTokens)

    def template_origin(self, name: str) -> str:
        return f"{self.path.name}: {_TEMPLATE}" + ("" if name == "default" else f".{name}")

    def corrections(self, context: int) -> Json:
        return {}

    def warnings(self) -> Iterator[str]:
        keys = self.parts.header.keys
        neutral = {key.format(architecture=self.architecture): values for key, values in _UNAPPLIED.items()}
        if ignored := [key for key in neutral if key in keys and keys[key] not in neutral[key]]:
            yield f"{self.path}: these are not applied: {', '.join(ignored)}."

    @cached_property
    def _pretrained(self) -> PretrainedTokenizer:
        from transformers import TokenizersBackend  # slow to import

        stored, templates = self.stored_tokenizer, self._templates()
        try:
            built = build_tokenizer(stored)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            raise SetupError(f"{self.path}: tokenizer.ggml: {one_line(error)}") from error
        tokenizer = TokenizersBackend(tokenizer_object=built, **stored.named_tokens())
        tokenizer.chat_template = templates if templates.keys() - {"default"} else templates.get("default")
        return PretrainedTokenizer(tokenizer, corrected=False)

    def _templates(self) -> dict[str, str]:
        header = self.parts.header
        default = {"default": header.keys[_TEMPLATE]} if _TEMPLATE in header.keys else {}
        return checked(header.under(_TEMPLATE) | default, dict[str, str], f"{self.path}: {_TEMPLATE}")


def open_file(model: str, path: Path, revision: str | None) -> GgufCheckpoint:
    parts = on_disk(path)
    described = _describe(parts)  # before the hash, which reads the whole file
    found = content_hash(parts)
    if revision not in (None, found):
        raise SetupError(f"revision {revision!r} is not that of the file {model!r}, which is {found}")
    return GgufCheckpoint(model, path.parent, found, *described, hub_file=None)


def open_on_hub(model: str, revision: str | None, weights: bool) -> GgufCheckpoint:
    repository, _, tag = model.partition(":")
    folder, parts = on_hub(repository, tag, revision)
    described = _describe(parts)
    if weights:
        download(repository, folder, parts)
    name = parts.paths[0].relative_to(folder).as_posix()
    return GgufCheckpoint(model, parts.paths[0].parent, folder.name, *described, hub_file=name)


def _describe(parts: Parts) -> tuple[Json, GenerationConfig, Parts, StoredTokenizer]:
    """Refuses what the header shows that we cannot serve."""
    header, path = parts.header, parts.paths[0]
    config, tokenizer = config_of(header, path), read_tokenizer(header, path)
    config |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.end_tokens()}
    sampling = header.under("general.sampling")
    fields = {name: sampling.get(key) for key, name in _SAMPLING.items()}
    fields["suppress_tokens"] = header.keys.get("tokenizer.ggml.suppress_tokens")
    generation = generation_of(fields, path)
    return config, generation, parts, tokenizer
