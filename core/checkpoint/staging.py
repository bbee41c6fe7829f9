"""Lets another library read a model's files, and finds the field at fault when it cannot."""

import json
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from sameseed.core.checkpoint.files import matching, one_line, read_json, read_text
from sameseed.core.errors import SetupError

Loaded = TypeVar("Loaded")

_MOST_TRIALS = 100  # for each file; one load can take a second


def load_staged(
    folder: Path, patterns: tuple[str, ...], load: Callable[[Path], Loaded], suspect: str
) -> Loaded:
    """Call `load` on a temporary folder that has plain UTF-8 copies of the text files `patterns`.

    Libraries raise anything on a damaged file, and seldom say where the damage is. So the error names the
    field without which `load` succeeds, or else `suspect`.
    """
    paths = [path for pattern in patterns for path in matching(folder, (pattern,))]
    texts = {str(path.relative_to(folder)): read_text(path) for path in paths}
    try:
        return _load(texts, load)
    except _LibraryError as error:
        culprit = _culprit(folder, texts, load) or suspect
        raise SetupError(f"{folder}/{culprit}: {error}") from error.__cause__


class _LibraryError(Exception):
    pass


def _load(texts: dict[str, str], load: Callable[[Path], Loaded]) -> Loaded:
    with TemporaryDirectory(prefix="sameseed-model-") as staged:
        for name, text in texts.items():
            Path(staged, name).parent.mkdir(exist_ok=True)
            Path(staged, name).write_bytes(text.encode())
        try:
            return load(Path(staged))
        except (SetupError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is not an Exception
            raise _LibraryError(one_line(error).replace(f"{staged}/", "")) from error


def _culprit(folder: Path, texts: dict[str, str], load: Callable[[Path], object]) -> str | None:
    contents = {name: read_json(folder / name) for name in texts if name.endswith(".json")}
    for name, content in contents.items():
        # Without model_type, transformers skips most of its checks, whichever field is at fault.
        for field in islice((key for key in content if key != "model_type"), _MOST_TRIALS):
            rest = {key: value for key, value in content.items() if key != field}
            try:
                _load(texts | {name: json.dumps(rest)}, load)
            except (_LibraryError, SetupError):
                continue
            return f"{name}: {field}"
    return None
