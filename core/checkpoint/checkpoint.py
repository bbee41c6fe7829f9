"""A model's files, from the hub or a folder, pinned to one revision."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sameseed.core.checkpoint.file_hashes import file_hash
from sameseed.core.errors import SetupError

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    WEIGHT_INDEX,
)
# transformers' default context lengths, for configs that state none (Gemma 3's do not).
UNSTATED_CONTEXTS = {"gemma3": 131072, "gemma3_text": 131072, "gpt2": 1024}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str  # the hub's commit, or a hash of a folder's content
    config: dict[str, Any] = field(repr=False, compare=False)
    generation_config: dict[str, Any] = field(repr=False, compare=False)

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config, which multimodal checkpoints nest."""
        return self.config | (self.config.get("text_config") or {})

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the model's JSON files; empty if it has no such file."""
        return _read_json(self.folder / name)

    def weight_files(self) -> list[Path]:
        files = [self.folder / name for name in _weight_names(self.folder)]
        for file in files:
            if not file.is_file():
                raise SetupError(f"model {self.name!r} lacks {file.name}: its weights must be safetensors")
        return files

    def context_length(self, max_model_len: int | None = None) -> int:
        own = _own_context_length(self.text_config)
        if own is None:
            if max_model_len is None:
                raise SetupError(f"model {self.name!r} does not state its context length: set max_model_len")
            return max_model_len
        if max_model_len is not None and max_model_len > own:
            raise SetupError(f"max_model_len is {max_model_len}, above the model's context length of {own}")
        return max_model_len or own

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # slow to import, and the engine does not need it

        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:  # the Rust library raises bare Exceptions
            raise SetupError(f"cannot load the tokenizer of {self.name!r}: {_first_line(error)}") from error


def open_checkpoint(model: str, revision: str | None = None, *, weights: bool = False) -> Checkpoint:
    """Find `model`, downloading its config and tokenizer if needed, and with `weights` its weights too."""
    # Unlike pathlib, os.path does not raise on an unknown user or on a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if is_folder:
        folder, found = Path(path).resolve(), _hash_folder(Path(path))
        if revision not in (None, found):
            raise SetupError(f"revision {revision!r} is not that of the files in {model!r}, which is {found}")
    else:
        with _no_progress_bars():
            folder = _download(model, revision, SMALL_FILES)
        found = folder.name
    config = _read_json(folder / "config.json")
    if not config:
        raise SetupError(f"model {model!r} has no config.json")
    checkpoint = Checkpoint(model, folder, found, config, _read_json(folder / "generation_config.json"))
    if weights:
        missing = [name for name in _weight_names(folder) if not (folder / name).is_file()]
        if missing and not is_folder:
            _download(model, found, missing)
        checkpoint.weight_files()
    return checkpoint


def _download(model: str, revision: str | None, files: Sequence[str]) -> Path:
    """Download `files`. If the hub is unreachable, huggingface_hub falls back to its local cache."""
    from huggingface_hub import errors, snapshot_download

    if model.startswith(("/", ".", "~")):
        raise SetupError(f"model {model!r} is not a folder")
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=list(files)))
    except errors.GatedRepoError as error:
        raise SetupError(f"model {model!r} is gated: ask for access on the hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"model {model!r} has no revision {revision!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SetupError(f"model {model!r} is neither a folder nor a model on the hub") from error
    except Exception as error:  # the hub's HTTP library, and so its errors, change between versions
        reason = _first_line(error.__cause__ or error)
        raise SetupError(f"model {model!r} is not a folder and cannot be downloaded: {reason}") from error


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with ExitStack() as stack:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {_first_line(error)}") from error
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it is not a JSON object")
    return content


def _weight_names(folder: Path) -> list[str]:
    return sorted(set(_read_json(folder / WEIGHT_INDEX).get("weight_map", {}).values())) or [WEIGHTS]


def _hash_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    small = sorted(path for pattern in SMALL_FILES for path in folder.glob(pattern))
    try:
        for path in filter(Path.is_file, [*small, *(folder / name for name in _weight_names(folder))]):
            digest.update(path.name.encode() + file_hash(path))
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from error
    return digest.hexdigest()[:40]


def _own_context_length(config: dict[str, Any]) -> int | None:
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


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
