"""Read settings from a file, the environment and flags, and validate them alone and together."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from sameseed.core.errors import SetupError
from sameseed.core.settings.catalog import CATALOG, VARIABLE_PREFIX, SettingInfo
from sameseed.core.settings.origins import as_browsers_send
from sameseed.core.settings.scopes import Scope
from sameseed.core.settings.settings import Settings

KEYS = ("api_key", "admin_key")  # only an ingress needs them, and a cluster's nodes may hold them

# Kubernetes gives every pod such variables for each Service. They may start with our prefix.
SERVICE_LINK = re.compile(r"\w+(_SERVICE_(HOST|PORT\w*)=.*|_PORT_\d+_(TCP|UDP)\w*=.*|_PORT=(tcp|udp)://.*)")


def make_settings(**values: Any) -> Settings:
    """Validate settings given as Python values. Environment variables are not read."""
    settings = Settings(**check_values(values))
    _refuse_contradictions(settings)
    _refuse_ineffective(settings)
    return replace(settings, cors_origins=tuple(map(as_browsers_send, settings.cors_origins)))


def load_settings(config: Path | None = None, flags: Mapping[str, str] | None = None) -> Settings:
    """A flag beats the environment, which beats the file. `flags` holds text, by setting name."""
    values = read_config(config) if config else {}
    values |= read_environment()
    for name, text in (flags or {}).items():
        values[name] = CATALOG[name].parse(text, CATALOG[name].flag)
    return make_settings(**values)


def check_values(values: Mapping[Any, Any], source: str = "") -> dict[str, Any]:
    return {name: _look_up(name, source).check(value, source) for name, value in values.items()}


def read_environment() -> dict[str, Any]:
    by_variable = {info.variable: info for info in CATALOG.values()}
    values = {}
    for variable, text in os.environ.items():
        if not variable.startswith(VARIABLE_PREFIX) or SERVICE_LINK.fullmatch(f"{variable}={text}"):
            continue
        if variable not in by_variable:
            hint = _suggestion(variable.upper(), by_variable, cutoff=0.8)
            raise SetupError(f"The environment variable {variable!r} is not a setting.{hint}")
        values[by_variable[variable].name] = by_variable[variable].parse(text, variable)
    return values


def read_config(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        values = yaml.load(data.decode(json.detect_encoding(data)), _ConfigLoader)
    except OSError as error:
        raise SetupError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except _RepeatedKey as error:
        raise SetupError(f"{path}, {error}.") from None
    except yaml.MarkedYAMLError as error:  # PyYAML's message quotes the text, which may be a secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{path}, line {line}: this is not valid YAML.") from None
    except (yaml.YAMLError, ValueError):
        raise SetupError(f"The config file {path} is not YAML text in UTF-8 or UTF-16.") from None
    if not isinstance(values, dict | None):
        raise SetupError(f"The config file {path} must hold lines of the form `setting: value`.")
    return check_values(values or {}, str(path))


def refuse_given(settings: Settings, names: Iterable[str], reason: str) -> None:
    """Refuse any of `names` that is not at its default. `reason` completes "X has no effect ..."."""
    for name in names:
        if getattr(settings, name) != CATALOG[name].default:
            raise SetupError(f"{name} has no effect {reason}.")


def refuse_outside(settings: Settings, scope: Scope, reason: str) -> None:
    """Refuse any setting that was given and that `scope` does not accept."""
    refuse_given(settings, (name for name, info in CATALOG.items() if scope not in info.scopes), reason)


def _look_up(name: Any, source: str) -> SettingInfo:
    if name not in CATALOG:
        where = f" (from {source})" if source else ""
        raise SetupError(f"{name!r} is not a setting{where}.{_suggestion(str(name).lower(), CATALOG)}")
    return CATALOG[name]


def _suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


class _RepeatedKey(Exception):
    pass


class _ConfigLoader(yaml.SafeLoader):
    def construct_scalar(self, node: Any) -> str:
        """Join surrogate pairs, in which JSON writers escape an emoji."""
        text: str = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Refuse a repeated key. PyYAML would silently keep the last value."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _RepeatedKey(f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# PyYAML reads 1e-5 as text. The exponent must have a sign, so that a commit such as 1234e56 stays text.
_ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+[eE][-+]\d+$"), "-0123456789"
)


def _refuse_contradictions(settings: Settings) -> None:
    for low, high in (
        ("max_model_len", "kv_cache_tokens"),
        ("min_replicas", "max_replicas"),
        ("ingress_replicas", "max_ingress_replicas"),
    ):
        least, most = getattr(settings, low), getattr(settings, high)
        if least is not None and most is not None and most < least:
            raise SetupError(f"{high} ({most}) must be at least {low} ({least}).")
    if (settings.threads or 0) % settings.tensor_parallel_size:
        raise SetupError("threads must be a multiple of tensor_parallel_size, since the shards share them.")
    if settings.replicas is not None and settings.max_replicas is not None:
        raise SetupError("replicas fixes the count and max_replicas lets it vary. Give only one of them.")
    if (settings.reasoning_start is None) != (settings.reasoning_end is None):
        raise SetupError("reasoning_start and reasoning_end must be given together.")
    if settings.kernels == "numba" and settings.device == "cuda":
        raise SetupError("kernels numba run on the CPU, not on device cuda.")
    if taken := [name for name in settings.names if name in settings.adapters]:
        raise SetupError(f"adapters has the name {taken[0]!r}, which is the served model's.")
    if settings.metrics_port == settings.port:
        raise SetupError(f"metrics_port and port are both {settings.port}.")


def _refuse_ineffective(settings: Settings) -> None:
    if settings.watermark_key_file is None:
        watermark = [name for name in CATALOG if name.startswith("watermark_")]
        refuse_given(settings, watermark, "without watermark_key_file")
    if settings.watermark_algorithm == "gumbel":
        refuse_given(settings, ["watermark_alpha"], "unless watermark_algorithm is dual_key_gumbel")
    if settings.watermark_dedup == "none":
        refuse_given(settings, ["watermark_history"], "when watermark_dedup is none")
    if not settings.admin_routes:
        refuse_given(settings, ["admin_root"], "without admin_routes")
    if settings.max_replicas is None:
        refuse_given(settings, ["min_replicas"], "without max_replicas")
    if settings.max_replicas is None and settings.max_ingress_replicas is None:
        delays = ["upscale_delay", "downscale_delay"]
        refuse_given(settings, delays, "without max_replicas or max_ingress_replicas")
    if settings.ray_address is not None:
        refuse_given(settings, ["metrics_port"], "with ray_address: that cluster has its own metrics port")
