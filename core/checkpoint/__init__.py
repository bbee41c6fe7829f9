"""A model's files, and whether we serve its family."""

import os
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from sameseed.core.checkpoint.checkpoint import Checkpoint, OnlyAnAdapter, open_folder
from sameseed.core.checkpoint.files import ADAPTER_CONFIG, checked, read_json
from sameseed.core.errors import SetupError

__all__ = ["Checkpoint", "open_checkpoint"]


class _Base(Struct):
    base_model_name_or_path: str | None = None
    revision: str | None = None


def open_checkpoint(model: str, revision: str | None = None, *, weights: bool = False) -> Checkpoint:
    """Find `model`, downloading its config and tokenizer if needed, and with `weights` its weights too.

    For a PEFT adapter this opens its base, which `core.served_adapters` then joins with it.
    """
    try:
        return _open_whole(model, revision, weights)
    except OnlyAnAdapter as found:
        folder, revision = found.folder, found.base_revision
    path = folder / ADAPTER_CONFIG
    base = checked(read_json(path), _Base, path)
    try:
        if not base.base_model_name_or_path:
            raise SetupError(f"{ADAPTER_CONFIG} has no base_model_name_or_path")
        checkpoint = _open_whole(base.base_model_name_or_path, revision or base.revision, weights)
    except SetupError as error:
        raise SetupError(
            f"{model!r} is a PEFT adapter whose base cannot be opened: {str(error).rstrip('.')}. "
            "To name another base, give that as the model, and this one in the setting adapters"
        ) from None
    return replace(checkpoint, adapter=folder)


def _open_whole(model: str, revision: str | None, weights: bool) -> Checkpoint:
    # Unlike pathlib, os.path does not raise on an unknown user or on a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    is_file = os.path.isfile(path)  # noqa: PTH113
    is_tagged = ":" in model and not model.startswith(("/", ".", "~"))
    if os.path.isdir(path) or not (is_file or is_tagged):  # noqa: PTH112
        return open_folder(model, revision, weights)
    from sameseed.core.checkpoint.gguf.checkpoint import open_file, open_on_hub  # slow to import

    # A link is not followed, since the other parts of a split file lie beside the link.
    return (
        open_file(model, Path(path).absolute(), revision)
        if is_file
        else open_on_hub(model, revision, weights)
    )
