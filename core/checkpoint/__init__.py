"""A model's files, and whether we serve its family."""

import os
from pathlib import Path

from sameseed.core.checkpoint.checkpoint import Checkpoint, open_folder

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(model: str, revision: str | None = None, *, weights: bool = False) -> Checkpoint:
    """Find `model`, downloading its config and tokenizer if needed, and with `weights` its weights too."""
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
