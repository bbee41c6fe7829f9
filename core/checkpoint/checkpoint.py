"""A model's files, from the hub or a folder, pinned to one revision."""

import codecs
import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from sameseed.core.checkpoint import files
from sameseed.core.checkpoint.adapter import ADAPTER_WEIGHTS
from sameseed.core.checkpoint.families import FAMILIES, check_supported
from sameseed.core.checkpoint.fields import (
    ArchitectureFields,
    ConfigFields,
    DeclaredTokens,
    TokenizerFields,
    WeightIndex,
)
from sameseed.core.checkpoint.file_hashes import file_hash
from sameseed.core.checkpoint.files import Json, checked, read_json
from sameseed.core.checkpoint.generation import GenerationConfig, read_generation
from sameseed.core.checkpoint.pretrained_tokenizer import PretrainedTokenizer, load_pretrained
from sameseed.core.checkpoint.quantization import Scheme, read_schemes
from sameseed.core.errors import SetupError

# With the weights, these make a folder's revision. Batch outputs store it, so the list must not change.
HASHED = (*files.SMALL_FILES, *files.OLDER_TOKENIZER, "chat_template.json")
# transformers' default context lengths, for configs that state none (Gemma 3's do not).
UNSTATED_CONTEXTS = {"gemma3": 131072, "gemma3_text": 131072, "gpt2": 1024}
LONGEST_CONTEXT = 2**24  # beyond it, float32 cannot tell one position from the next
_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "rope_scaling", "rope_parameters")
_HOW_TO_MERGE = "merge it with PEFT's merge_and_unload(), and serve the saved result"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str  # the hub's commit, or a hash of a folder's content
    config: Json = field(repr=False, compare=False)
    generation: GenerationConfig = field(repr=False, compare=False)
    adapter: Path | None = field(default=None, kw_only=True)  # what was opened, if this is only its base

    @property
    def identity(self) -> str:
        """It differs between any two models that can reply differently."""
        return self.revision

    @property
    def text_config(self) -> Json:
        """The language model's part of the config, which multimodal checkpoints nest."""
        return self.config | (self.config.get("text_config") or {})

    def schemes(self) -> tuple[Scheme, ...]:
        """How its safetensors are quantized. An unsupported method is refused."""
        return read_schemes(self.config, self.folder)

    def is_quantized(self) -> bool:
        return bool(self.schemes())

    def weight_files(self) -> list[Path]:
        names = weight_names(self.folder)
        for name in names:
            if not (self.folder / name).is_file():
                _refuse_a_choice_of_gguf(self.name, self.folder.glob("*.gguf"))
                if name == files.WEIGHTS:
                    raise SetupError(
                        f"model {self.name!r} lacks {name}, or a weight_map in {files.WEIGHT_INDEX}: "
                        "its weights must be safetensors"
                    )
                raise SetupError(f"model {self.name!r} lacks {name}, of weight_map in {files.WEIGHT_INDEX}")
        return [self.folder / name for name in names]

    def context_length(self, max_model_len: int | None = None) -> int:
        own = _own_context_length(self.text_config)
        if own and max_model_len and max_model_len > own:
            raise SetupError(f"max_model_len is {max_model_len}, above the model's context length of {own}")
        if length := max_model_len or (own if own and own <= LONGEST_CONTEXT else None):
            return length
        sources = ", ".join(name for name in _CONTEXT_FIELDS if self.text_config.get(name))
        problem = f"{sources}: the context is {own} tokens" if own else "it has no max_position_embeddings"
        raise SetupError(f"{self.folder / files.CONFIG}: {problem}: set max_model_len")

    def load_tokenizer(self) -> Any:
        return self._pretrained.tokenizer

    def tokenizer_fields(self) -> TokenizerFields:
        path = self.folder / files.TOKENIZER
        return (
            checked(read_json(path), TokenizerFields, path) if path.is_file() else self._converted_tokenizer()
        )

    def declared_tokens(self) -> DeclaredTokens:
        declared: Json = {}
        for path in (self.folder / files.SPECIAL_TOKENS, self.folder / files.TOKENIZER_CONFIG):
            declared |= read_json(path)
            tokens = checked(declared, DeclaredTokens, path)
        return tokens

    def template_origin(self, name: str) -> str:
        """The file, and the field if there is one, that holds the chat template `name`."""
        file = files.CHAT_TEMPLATE if name == "default" else f"additional_chat_templates/{name}.jinja"
        return file if (self.folder / file).exists() else f"{files.TOKENIZER_CONFIG}: chat_template"

    def corrections(self, context: int) -> Json:
        """What shapes replies here but did not in the first release. It is empty for most models."""
        templates = files.matching(self.folder, files.TEMPLATES)
        found = {
            "generation": self.generation.beyond_sampling(context),
            "tokenizer": self._pretrained.corrected,
            "template": any(path.read_bytes().startswith(codecs.BOM_UTF8) for path in templates),
        }
        return {name: value for name, value in found.items() if value}

    def warnings(self) -> Iterator[str]:
        """What transformers would act on, and we do not."""
        if ignored := self.generation.ignored:
            yield f"{self.folder / self.generation.file}: these are not applied: {', '.join(ignored)}."
        if (self.folder / files.ADAPTER_CONFIG).exists():
            yield (
                f"{self.folder / files.ADAPTER_CONFIG}: this PEFT adapter is not applied, and the full "
                f"weights beside it are served. If they do not include it, {_HOW_TO_MERGE}."
            )
        if "AutoModelForCausalLM" in (self.config.get("auto_map") or {}):
            yield f"{self.folder / files.CONFIG}: the code in auto_map is not run; model_type decides."
        if files.WEIGHTS not in weight_names(self.folder) and (self.folder / files.WEIGHTS).exists():
            yield f"{self.folder / files.WEIGHTS} is not read, since {files.WEIGHT_INDEX} names other files."

    def _converted_tokenizer(self) -> TokenizerFields:
        return msgspec.json.decode(self.load_tokenizer().backend_tokenizer.to_str(), type=TokenizerFields)

    @cached_property
    def _pretrained(self) -> PretrainedTokenizer:
        return load_pretrained(self.folder, self.config.get("model_type") or "")


class OnlyAnAdapter(SetupError):
    """The folder holds a PEFT adapter, and no weights of a whole model."""

    def __init__(self, folder: Path, revision: str | None) -> None:
        super().__init__(f"{folder} is a PEFT adapter, not a whole model")
        self.folder, self.base_revision = folder, revision


def open_folder(model: str, revision: str | None, weights: bool) -> Checkpoint:
    """A model as transformers saves it, on disk or on the hub."""
    path = os.path.expanduser(model)  # noqa: PTH111
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if is_folder:
        folder = Path(path).resolve()
        if _is_only_an_adapter(folder, (each.name for each in folder.glob("model.*"))):
            raise OnlyAnAdapter(folder, revision)
        found = _hash_folder(folder)
        if revision not in (None, found):
            raise SetupError(f"revision {revision!r} is not that of the files in {model!r}, which is {found}")
    elif model.startswith(("/", ".", "~")):
        raise SetupError(f"model {model!r} is not a folder or a file")
    elif model.endswith(".gguf"):
        raise SetupError(f"model {model!r} is not a file. One on the hub is named as org/repo:FILE.gguf")
    else:
        folder = _download(model, revision)
        found = folder.name
    config = read_json(folder / files.CONFIG)
    if not config:
        _refuse_a_choice_of_gguf(model, folder.glob("*.gguf"))
        raise SetupError(f"model {model!r} has no config.json")
    checked(config, ConfigFields, folder / files.CONFIG)
    if config.get("model_type") in FAMILIES:
        checked(config, ArchitectureFields, folder / files.CONFIG)
    checkpoint = Checkpoint(model, folder, found, config, read_generation(folder, config))
    if weights:
        checkpoint.schemes()  # before a long download
        if not is_folder:
            check_supported(config)
            _download_weights(model, folder)
        checkpoint.weight_files()
    return checkpoint


def _download(model: str, revision: str | None) -> Path:
    from sameseed.core.checkpoint.hub import fetch, file_sizes  # slow to import

    def can_start(folder: Path) -> bool:
        return (folder / files.CONFIG).is_file() and files.has_tokenizer(folder)

    folder = fetch(model, revision, (*files.SMALL_FILES, files.MODELOPT_CONFIG), can_start)
    listed = file_sizes(model, folder)
    if _is_only_an_adapter(folder, listed):
        fetch(model, folder.name, [ADAPTER_WEIGHTS], lambda _: (folder / ADAPTER_WEIGHTS).is_file())
        raise OnlyAnAdapter(folder, None)
    if not any(name.endswith(".safetensors") for name in listed):
        _refuse_a_choice_of_gguf(model, [f"{model}:{name}" for name in listed if name.endswith(".gguf")])
    if not files.has_tokenizer(folder):
        fetch(model, folder.name, files.OLDER_TOKENIZER, can_start)
    return folder


def _download_weights(model: str, folder: Path) -> None:
    from sameseed.core.checkpoint.hub import fetch

    if missing := [name for name in weight_names(folder) if not (folder / name).is_file()]:
        fetch(model, folder.name, missing, lambda _: False)


def _is_only_an_adapter(folder: Path, names: Iterable[str]) -> bool:
    has_weights = not {files.WEIGHTS, files.WEIGHT_INDEX}.isdisjoint(names)
    return (folder / files.ADAPTER_CONFIG).exists() and not has_weights


def _refuse_a_choice_of_gguf(model: str, choices: Iterable[Path | str]) -> None:
    if names := sorted(map(str, choices)):
        raise SetupError(f"model {model!r} holds GGUF files. Name one, such as {names[0]}")


def weight_names(folder: Path) -> list[str]:
    index = checked(read_json(folder / files.WEIGHT_INDEX), WeightIndex, folder / files.WEIGHT_INDEX)
    return sorted(set(index.weight_map.values())) or [files.WEIGHTS]


def _hash_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    try:
        paths = [*files.matching(folder, HASHED), *(folder / name for name in weight_names(folder))]
        for path in filter(Path.is_file, paths):
            digest.update(path.name.encode() + file_hash(path))
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()[:40]


def _own_context_length(config: Json) -> int | None:
    length = config.get("max_position_embeddings") or config.get("n_positions")
    if not length:
        return UNSTATED_CONTEXTS.get(str(config.get("model_type")))
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor") or 1
    if kind == "yarn":
        return int(max(length, (rope.get("original_max_position_embeddings") or length) * factor))
    # Gemma 3's configs, like those with llama3 RoPE, state a length that is already scaled.
    if kind == "linear" and not str(config.get("model_type")).startswith("gemma3"):
        return int(length * factor)
    return int(length)
