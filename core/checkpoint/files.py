"""The files of a model folder, and how one is read. Each error names the file, and the field if it can."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sameseed.core.errors import SetupError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"

TEMPLATES = (CHAT_TEMPLATE, "additional_chat_templates/*.jinja")
OLDER_TOKENIZER = ("tokenizer.model", "vocab.json", "merges.txt")  # read only if there is no tokenizer.json
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    *TEMPLATES,
    WEIGHT_INDEX,
)

Json = dict[str, Any]
Fields = TypeVar("Fields")


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def has_tokenizer(folder: Path) -> bool:
    sentencepiece, vocab, merges = ((folder / name).is_file() for name in OLDER_TOKENIZER)
    return (folder / TOKENIZER).is_file() or sentencepiece or (vocab and merges)


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    if not path.is_symlink() and not path.exists():  # a broken link is a lost file, not an absent one
        return {}
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, error) from error
    if not isinstance(content, dict):
        raise SetupError(f"cannot read {path}: it is not a JSON object")
    return content


def checked(content: Json, fields: type[Fields], file: Path | str) -> Fields:
    """The part of a file's content that `fields` describes."""
    try:
        return msgspec.convert(content, fields, str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"{file}: {error}") from None


def unreadable(path: Path, error: BaseException) -> SetupError:
    reason = "it is a Git LFS pointer; run `git lfs pull`" if _is_lfs_pointer(path) else one_line(error)
    return SetupError(f"cannot read {path}: {reason}")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _is_lfs_pointer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(64).startswith(b"version https://git-lfs.")
    except OSError:
        return False
