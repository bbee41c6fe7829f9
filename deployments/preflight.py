"""Quick checks of the settings, ports and model, so that a mistake is reported before Ray starts."""

import ipaddress
import socket
from typing import Any

from msgspec.structs import replace

from sameseed.core.checkpoint import Checkpoint, open_checkpoint
from sameseed.core.checkpoint.families import check_supported
from sameseed.core.checkpoint.quantization import ALREADY_QUANTIZED
from sameseed.core.errors import SetupError
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import CATALOG
from sameseed.core.settings.configuration import (
    KEYS,
    check_values,
    make_settings,
    read_environment,
    refuse_given,
    refuse_outside,
)
from sameseed.core.watermark import read_keys
from sameseed.frontend.admin.folders import root_of
from sameseed.frontend.planning.defaults import RequestDefaults


def check_serve_args(args: dict[str, Any]) -> Settings:
    """Settings from a Serve config's `args`. The environment overrides them, as it does a settings file."""
    for name in KEYS:
        if name in args:
            variable = CATALOG[name].variable
            raise SetupError(f"{name} would show in the Serve config. Set {variable} on the nodes instead.")
    settings = make_settings(**check_values(args, "args") | read_environment())
    refuse_outside(settings, Scope.SERVE_CONFIG, "in a Serve config, where it is the cluster's to decide")
    _check_admin_key(
        settings, "under a Serve config, which may listen on any address. Set SAMESEED_ADMIN_KEY"
    )
    return settings


def check_admin(settings: Settings) -> Settings:
    """For `sameseed serve`. It makes `admin_root` absolute, since replicas have another working folder."""
    _check_admin_key(settings, None if _is_loopback(settings.host) else f"on host {settings.host}")
    return replace(settings, admin_root=root_of(settings))


def _check_admin_key(settings: Settings, exposure: str | None) -> None:
    """`make_settings` cannot do this: every command on a node inherits the node's key."""
    if not settings.admin_routes:
        refuse_given(settings, ["admin_key"], "without admin_routes")
    elif exposure and not settings.admin_key:
        raise SetupError(f"admin_routes needs an admin_key {exposure}.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_ports(settings: Settings) -> None:
    """With `ray_address`, `port` is not checked here: that cluster's own proxy may be listening on it."""
    if settings.ray_address is None:
        check_port("port", settings.host, settings.port)
    if settings.metrics_port is not None:
        check_port("metrics_port", "127.0.0.1", settings.metrics_port)


def check_port(name: str, host: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # ignore connections in TIME_WAIT
        try:
            probe.bind((host, port))
        except OSError as error:
            raise SetupError(f"Cannot listen on host {host}, {name} {port}: {error.strerror}.") from None


def check_model(settings: Settings, *, weights: bool) -> Checkpoint:
    """Resolve the revision that every replica will load. Weights are fetched last, if the checks pass."""
    RequestDefaults(settings)
    checkpoint = open_checkpoint(settings.model, settings.revision)
    check_supported(checkpoint.config)
    if checkpoint.is_quantized() and settings.quantize:
        raise SetupError(ALREADY_QUANTIZED)
    checkpoint.context_length(settings.max_model_len)
    if settings.tensor_parallel_size > 1:
        _check_shards(settings, checkpoint)
    if weights:
        read_keys(settings)  # replicas on this machine will read the same file
        open_checkpoint(checkpoint.name, checkpoint.revision, weights=True)
    return checkpoint


def _check_shards(settings: Settings, checkpoint: Checkpoint) -> None:
    from sameseed.workers.model.configs import spec_of  # late, since it brings torch into the driver
    from sameseed.workers.model.shard import check_divides

    check_divides(spec_of(checkpoint), settings.tensor_parallel_size)
