"""A model's files, and whether we serve its family."""

from sameseed.core.checkpoint.checkpoint import Checkpoint, open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
