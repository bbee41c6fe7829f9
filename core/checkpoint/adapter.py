"""A LoRA adapter as PEFT saves it, read whole, so that its folder may change or go afterwards."""

import hashlib
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import safetensors
from msgspec import Meta, Struct

from sameseed.core.checkpoint.files import ADAPTER_CONFIG, Json, checked, read_json, unreadable
from sameseed.core.errors import SetupError

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_NOT_COMPUTED = (
    *("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
    *(
        "target_parameters",
        "alora_invocation_tokens",
        "use_qalora",
        "use_bdlora",
        "arrow_config",
        "kasa_config",
    ),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of init_lora_weights


class Half(Struct, frozen=True):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    data: bytes


class Update(Struct, frozen=True):
    """What is added to a linear layer's output: scale * b @ a @ x."""

    a: Half  # [rank, inputs]
    b: Half  # [outputs, rank]
    scale: float


class Adapter(Struct, frozen=True):
    digest: str  # equal for two adapters only if they compute the same
    updates: dict[str, Update]  # by module, as the file names it


_Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]


class _Config(Struct):
    lora_alpha: _Alpha = 8
    r: Annotated[int, Meta(ge=1)] = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None


def open_adapter(location: str, max_rank: int) -> Adapter:
    """`location` is a folder or a name on the hub. The engine checks that the adapter fits its model."""
    folder = _folder_of(location)
    config = _read_config(folder)
    if (rank := max([config.r, *(config.rank_pattern or {}).values()])) > max_rank:
        raise SetupError(
            f"{folder / ADAPTER_CONFIG}: its rank is {rank}, above the max_adapter_rank of {max_rank}"
        )
    path = folder / ADAPTER_WEIGHTS
    updates = {
        module: _update(module, halves, config, path) for module, halves in sorted(_read_halves(path).items())
    }
    if not updates:
        raise SetupError(f"{path} holds no tensors")
    return Adapter(hashlib.sha256(msgspec.msgpack.encode(updates)).hexdigest(), updates)


def _folder_of(location: str) -> Path:
    path = os.path.expanduser(location)  # noqa: PTH111 (pathlib raises on an unknown user)
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path)
    if location.startswith(("/", ".", "~")):
        raise SetupError(f"the adapter {location!r} is not a folder")
    from sameseed.core.checkpoint.hub import fetch  # slow to import

    return fetch(location, None, [ADAPTER_WEIGHTS], lambda folder: (folder / ADAPTER_WEIGHTS).is_file())


def _read_config(folder: Path) -> _Config:
    path = folder / ADAPTER_CONFIG
    if not (fields := read_json(path)):
        raise SetupError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    if problem := _not_served(fields):
        raise SetupError(
            f"{path}: {problem}. Merge the adapter with PEFT's merge_and_unload(), and serve the result"
        )
    return checked(fields, _Config, path)


def _not_served(fields: Json) -> str | None:
    if (kind := fields.get("peft_type")) != "LORA":
        return f"peft_type is {kind!r}, and only LORA is supported"
    if (bias := fields.get("bias") or "none") != "none":
        return f"bias is {bias!r}, and trained biases are not supported"
    if str(start := fields.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        return f"init_lora_weights is {start!r}, which changes the base model's weights"
    return next((f"{name} is not supported" for name in _NOT_COMPUTED if fields.get(name)), None)


def _read_halves(path: Path) -> dict[str, dict[str, Half]]:
    try:
        tensors: list[tuple[str, Any]] = safetensors.deserialize(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise unreadable(path, error) from error
    halves: dict[str, dict[str, Half]] = {}
    for name, tensor in sorted(tensors):
        if not (match := _TENSOR.fullmatch(name)):
            raise SetupError(
                f"{path}: {name} is not supported, since it is no lora_A or lora_B of a linear layer"
            )
        if tensor["dtype"] not in ("F32", "F16", "BF16") or len(tensor["shape"]) != 2:
            raise SetupError(f"{path}: {name} must be a matrix of floats")
        half = Half(tensor["dtype"], tuple(tensor["shape"]), bytes(tensor["data"]))
        halves.setdefault(match["module"], {})[match["half"]] = half
    return halves


def _update(module: str, halves: dict[str, Half], config: _Config, path: Path) -> Update:
    if len(halves) != 2:
        raise SetupError(f"{path}: {module} has only one of lora_A and lora_B")
    rank = _by_pattern(module, config.rank_pattern, config.r, path)
    if not halves["A"].shape[0] == halves["B"].shape[1] == rank > 0:
        raise SetupError(f"{path}: {module} does not have the rank {rank}, which {ADAPTER_CONFIG} gives it")
    alpha = _by_pattern(module, config.alpha_pattern, config.lora_alpha, path)
    return Update(halves["A"], halves["B"], alpha / (math.sqrt(rank) if config.use_rslora else rank))


def _by_pattern(module: str, patterns: dict[str, Any] | None, default: float, path: Path) -> float:
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(value)
        except re.error as error:
            raise SetupError(
                f"{path.with_name(ADAPTER_CONFIG)}: {pattern!r} is no pattern: {error}"
            ) from None
    return default
