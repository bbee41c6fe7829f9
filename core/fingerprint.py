"""`system_fingerprint`: a name for all that decides a reply, other than its request."""

import hashlib
import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import msgspec

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.settings import Settings
from sameseed.core.watermark import read_keys

# Raise this when the same request would get other tokens for a reason outside the kernels: how seeds
# become noise, how prompts are built, or how bans and grammars are applied.
RULES_VERSION = 1

_SHAPING = ("tool_format", "reasoning_start", "reasoning_end", "reasoning_share", "exclude_input_in_output")
_LIBRARIES = ("llguidance", "regex")  # they decide which tokens a grammar or a banned script leaves
_MARKING = ("algorithm", "alpha", "context_width", "dedup", "history", "short_context")


def fingerprint(settings: Settings, checkpoint: Checkpoint, arithmetic: Sequence[str]) -> str:
    parts = [
        RULES_VERSION,
        checkpoint.revision,
        checkpoint.context_length(settings.max_model_len),
        list(arithmetic),
        _template(settings.chat_template),
        [getattr(settings, name) for name in _SHAPING],
        msgspec.to_builtins(settings.logit_bias_presets, str_keys=True),
        [_version(name) for name in _LIBRARIES],
    ]
    material = json.dumps(parts, sort_keys=True).encode()
    if keys := read_keys(settings):
        marking = [getattr(settings, f"watermark_{name}") for name in _MARKING]
        # A slow hash, so that the fingerprint is a worse way to guess the key than marked text is.
        material = hashlib.pbkdf2_hmac("sha256", json.dumps([keys, marking]).encode(), material, 100_000)
    return f"fp_{hashlib.sha256(material).hexdigest()[:12]}"


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _template(setting: str | None) -> str | None:
    try:
        return setting and Path(setting).expanduser().read_bytes().hex()
    except (OSError, ValueError, RuntimeError):  # the template itself, and not its file
        return setting
