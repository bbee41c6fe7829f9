"""Finds a GGUF model's files, on disk or on the hub, and joins the headers of a split one."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sameseed.core.checkpoint.file_hashes import file_hash
from sameseed.core.checkpoint.gguf.header import Header, read_header
from sameseed.core.errors import SetupError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf\Z)", re.IGNORECASE)
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Parts:
    paths: tuple[Path, ...]  # those on the hub may not be downloaded yet
    header: Header  # the first part's keys, and every part's tensors


def on_disk(path: Path) -> Parts:
    return _joined([path.with_name(name) for name in _part_names(path.name)], _read_file)


def content_hash(parts: Parts) -> str:
    return hashlib.sha256(b"".join(map(file_hash, parts.paths))).hexdigest()[:40]


def on_hub(repository: str, tag: str, revision: str | None) -> tuple[Path, Parts]:
    """The commit's folder in the cache, and the parts. Of one that is not there, only the header is read."""
    from sameseed.core.checkpoint import hub  # slow to import

    folder = hub.fetch(repository, revision, [], lambda cached: any(cached.rglob("*.gguf")))
    sizes = hub.file_sizes(repository, folder)

    def read(path: Path) -> Header:
        name = path.relative_to(folder).as_posix()
        if path.is_file():
            return _read_file(path)
        if name not in sizes:
            raise SetupError(f"model {repository!r} lacks {name}")
        return hub.peek(repository, folder.name, name, partial(read_header, path=path, size=sizes[name]))

    return folder, _joined([folder / name for name in _part_names(_choose(repository, tag, sizes))], read)


def download(repository: str, folder: Path, parts: Parts) -> None:
    from sameseed.core.checkpoint import hub

    if missing := [path.relative_to(folder).as_posix() for path in parts.paths if not path.is_file()]:
        hub.fetch(repository, folder.name, [glob.escape(name) for name in missing], lambda _: False)


def _choose(repository: str, tag: str, names: Iterable[str]) -> str:
    """`tag` is a file's name, or a word of it such as Q4_K_M."""
    models = sorted({_part_names(name)[0] for name in names if name.lower().endswith(".gguf")})
    models = [name for name in models if "mmproj" not in name.lower()]  # the image half of a model
    word = re.compile(rf"(\A|[-._/]){re.escape(tag)}[-.]", re.IGNORECASE)
    found = [tag] if tag in names else [name for name in models if word.search(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise SetupError(f"{tag!r} fits several files of {repository!r}. Name one: {', '.join(found)}")
    raise SetupError(
        f"model {repository!r} has no GGUF file for {tag!r}. It has: {', '.join(models) or 'none'}"
    )


def _part_names(name: str) -> list[str]:
    """Any part of a split file stands for the whole."""
    if not (part := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{number + 1:05}-of-{part[2]}", name) for number in range(int(part[2]) or 1)]


def _joined(paths: list[Path], read: Callable[[Path], Header]) -> Parts:
    headers = [read(path) for path in paths]
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        place = header.keys.get("split.no", 0), header.keys.get("split.count") or 1
        if place != (index, len(paths)):
            raise SetupError(
                f"{path}: split.no and split.count are {place!r:.40}, which its name contradicts. "
                "The parts of a split file must keep their names, such as NAME-00001-of-00002.gguf"
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if len(tensors) != sum(len(header.tensors) for header in headers):
        raise SetupError(f"the parts of {paths[0]} do not belong together: a tensor is in two of them")
    return Parts(tuple(paths), Header(headers[0].keys, tensors))


def _read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return read_header(iter(partial(file.read, _CHUNK), b""), path, path.stat().st_size)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
