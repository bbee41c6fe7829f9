"""`system_fingerprint`: a hash of everything that decides a reply, other than its request."""

import hashlib
import json
from importlib import metadata
from pathlib import Path

import msgspec

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import CATALOG, names_in
from sameseed.core.watermark import read_keys

# Raise this when the same request would get other tokens for a reason outside the kernels: how seeds
# become noise, how prompts are built, how bans and grammars are applied, or a setting's default.
RULES_VERSION = 1

_LIBRARIES = ("llguidance", "regex")  # they decide which tokens a grammar or a banned script allows


def fingerprint(
    settings: Settings, checkpoint: Checkpoint, *, device: str, kernels: str, dtype: str, spec: object
) -> str:
    """The keywords describe what the engine loaded, since its settings may only say `auto`."""
    # Defaults are left out, so that adding a setting does not change existing fingerprints.
    given = {name: getattr(settings, name) for name in names_in(Scope.FINGERPRINT)}
    given = {name: value for name, value in given.items() if value != CATALOG[name].default}
    # These count by what they resolve to: the same files under another name give the same replies.
    context = checkpoint.context_length(settings.max_model_len)
    resolved = {
        "model": spec,
        "revision": checkpoint.identity,
        "chat_template": _template(settings.chat_template),
        "device": device,
        "kernels": kernels,
        "dtype": dtype,
        "max_model_len": context,
        "watermark_key_file": None,  # the keys are mixed in below
    }
    if corrections := checkpoint.corrections(context):
        resolved["corrections"] = corrections
    if defaults := settings.request_defaults:  # as text, since the order of a schema's keys shapes a reply
        resolved["request_defaults"] = {name: msgspec.json.encode(value) for name, value in defaults.items()}
    given.pop("activations", None)  # `kernels` names what it resolved to
    parts = [RULES_VERSION, given | resolved, {name: _version(name) for name in _LIBRARIES}]
    material = json.dumps(msgspec.to_builtins(parts, str_keys=True), sort_keys=True).encode()
    if keys := read_keys(settings):
        # A slow hash, so that guessing the key from the fingerprint is no easier than from watermarked text.
        material = hashlib.pbkdf2_hmac("sha256", json.dumps(keys).encode(), material, 100_000)
    return f"fp_{hashlib.sha256(material).hexdigest()[:12]}"


def derived(base: str, digest: str | None) -> str:
    """The fingerprint of `base` under an adapter, or under other weights, with this digest."""
    return base if digest is None else f"fp_{hashlib.sha256(f'{base} {digest}'.encode()).hexdigest()[:12]}"


def check_expected(settings: Settings, base: str, adapter: str | None = None) -> None:
    """If the served model is an adapter, the check waits for the call that brings its digest."""
    if settings.names[0] in settings.adapters and adapter is None:
        return
    if settings.expect_fingerprint not in (None, found := derived(base, adapter)):
        raise SetupError(
            f"system_fingerprint is {found}, but expect_fingerprint is {settings.expect_fingerprint}. "
            "The model, a setting, the device or a library has changed in a way that can change replies."
        )


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _template(setting: str | None) -> str | None:
    try:
        return setting and Path(setting).expanduser().read_bytes().hex()
    except (OSError, ValueError, RuntimeError):  # not a path, so the setting is the template itself
        return setting
