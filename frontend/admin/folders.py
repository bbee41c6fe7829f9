"""The only code that opens a path from a client. It reads nothing outside `admin_root`."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sameseed.core.checkpoint import files
from sameseed.core.checkpoint.adapter import ADAPTER_WEIGHTS, Adapter, open_adapter
from sameseed.core.checkpoint.checkpoint import HASHED, weight_names
from sameseed.core.errors import RequestError, SetupError
from sameseed.core.settings import Settings
from sameseed.frontend.body.wire import excerpt

COPIES = ".sameseed"  # in `admin_root`, with a folder for each launch


def root_of(settings: Settings) -> str | None:
    """`admin_root` as an absolute path without links."""
    if settings.admin_root is None:
        return None
    root = os.path.realpath(os.path.expanduser(settings.admin_root))  # noqa: PTH111
    if not os.path.isdir(root):  # noqa: PTH112
        raise SetupError(f"admin_root {settings.admin_root!r} is not a folder.")
    return root


class Folders:
    """A relative path starts at `admin_root`."""

    def __init__(self, settings: Settings) -> None:
        self._root, self._max_rank = root_of(settings), settings.max_adapter_rank

    def read_adapter(self, given: str) -> Adapter:
        with _blaming("lora_path"):
            folder = self._folder(given)
            for name in (files.ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                self._file(folder / name)
            return open_adapter(str(folder), self._max_rank)

    def copy_model(self, given: str, launch: str) -> Path:
        """A replica that starts later needs these weights too, when a trainer has long overwritten them."""
        with _blaming("model_path"):
            folder = self._folder(given)
            copy = Path(str(self._root), COPIES, launch, secrets.token_hex(8))
            try:
                copy.mkdir(parents=True)
                small = files.matching(folder, (*HASHED, files.MODELOPT_CONFIG))
                self._copy((str(path.relative_to(folder)) for path in small), folder, copy)
                self._copy(weight_names(copy), folder, copy)
            except BaseException as error:
                shutil.rmtree(copy, ignore_errors=True)
                if isinstance(error, OSError):
                    raise SetupError(f"it cannot be copied within admin_root: {error}") from None
                if isinstance(error, SetupError):
                    raise SetupError(str(error).replace(str(copy), given)) from None
                raise
            return copy

    def _copy(self, names: Iterable[str], folder: Path, copy: Path) -> None:
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise SetupError(f"{files.WEIGHT_INDEX} names {excerpt(name)}, which is not in the folder")
            if (path := self._file(folder / name)).exists():  # else the engine says what is missing
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy / name)

    def _folder(self, given: str) -> Path:
        if self._root is None:
            raise SetupError("this server reads no folders, since it has no admin_root")
        if not (folder := self._inside(Path(self._root, given))).is_dir():
            raise SetupError(f"{excerpt(given)} is not a folder")
        return folder

    def _file(self, path: Path) -> Path:
        if (real := self._inside(path)).exists() and not real.is_file():  # to open a pipe would hang
            raise SetupError(f"{path} is not a regular file")
        return real

    def _inside(self, path: Path) -> Path:
        if not (real := Path(os.path.realpath(path))).is_relative_to(str(self._root)):
            raise SetupError(f"{str(path)!r:.300} is not under admin_root, once links are followed")
        return real


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"{field}: {error.strerror}.", field) from None
    except ValueError as error:  # a `SetupError`, or a path with a null byte
        raise RequestError(f"{field}: {str(error).rstrip('.')}.", field) from None
