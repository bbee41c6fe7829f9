"""Joining a Ray cluster, or starting a private one that talks to nothing outside this machine."""

import importlib.metadata
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.deployments.cluster.janitor import Janitor
from sameseed.deployments.cluster.watchdog import exiting_if_the_cluster_dies

# gRPC would send Serve's calls between our own processes to `https_proxy`. It reads this variable first.
DIRECT_GRPC = {"grpc_proxy": ""}

# Worth setting on every node of any cluster. Each can be overridden from the environment.
SERVE_TUNING = {
    # Our handlers never block, so Serve's extra threads would only add hops to each message.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # gRPC costs less per message than an actor call, but by default refuses messages over 4 MiB.
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    # Kill an unhealthy replica at once. A frozen one cannot drain, and holds its GPU while Serve waits.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    # Serve replaces its HTTP proxy after three failed checks, which by default are 10 s apart.
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "0.5",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "3",
    "RAY_SERVE_PROXY_GRACEFUL_SHUTDOWN_TIMEOUT_S": "1",
    **DIRECT_GRPC,
}

# Ray's default timers suit a large cluster. On one machine, slower ones save CPU while the server is idle.
IDLE_TUNING = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # else the monitor lists its folder ten times a second
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",  # the default, 15, would let any other program starve the engine
}

# Show our replicas' log in the terminal. Ray's own log goes only to its files.
PLAIN_LOG = {
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_COLOR_PREFIX": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}

# These keep the cluster on loopback and behind a token. The environment cannot override them.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address 127.0.0.1, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call would start a second cluster, with Ray's defaults
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_SKIP_METRICS": "1",  # the port is on loopback, and Prometheus could not know the token
    "RAY_gcs_rpc_server_reconnect_timeout_s": "3",  # how long the proxy outlives a killed driver
    **DIRECT_GRPC,
}

REAL_HOME = "HOME_OUTSIDE_RAY"
ACTORS_AT_START = 5  # given as `num_cpus`, because Ray prestarts one worker process for each CPU
LONGEST_TEMPORARY_FOLDER = 20  # Ray's socket paths, which lie below it, must fit in 107 bytes


@contextmanager
def connected(settings: Settings) -> Iterator[None]:
    """Enter this before importing Ray. On exit, a private cluster's processes and files are removed."""
    forwarding = {"RAY_DEDUP_LOGS": "0"}  # or Ray drops the lines of requests that differ only in numbers
    if settings.log_format == "json":
        forwarding["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"
    cluster = _joined(settings.ray_address) if settings.ray_address else _private_cluster(settings)
    with _environment({**forwarding, **os.environ}), cluster:
        yield


@contextmanager
def private_environment() -> Iterator[Path]:
    """Keep any Ray node started in this block on loopback, with its files in the folder yielded."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray has read its environment already, and would listen on every interface.")
    parent = tempfile.gettempdir()
    parent = parent if len(parent) <= LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="sameseed", dir=parent, ignore_cleanup_errors=True) as folder:
        # Ray asks the clouds' metadata services where it runs, unless this file is in the home folder.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        defaults = SERVE_TUNING | IDLE_TUNING | PLAIN_LOG | _real_home()
        defaults["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        with _environment({**defaults, **os.environ, **PRIVATE, "HOME": folder, "RAY_TMPDIR": folder}):
            yield Path(folder)


def restore_home() -> None:
    """Undo `private_environment`'s change of HOME, so that `~` in a user's path means their home."""
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]


@contextmanager
def _private_cluster(settings: Settings) -> Iterator[None]:
    with private_environment() as folder, _without_wakeup_preemption():
        import ray

        from sameseed.deployments import ray_private

        most_replicas = settings.replicas or settings.max_replicas or 1
        with _cleaned_up_on_exit(folder) as janitor:
            _init(
                address="local",
                num_cpus=max(ACTORS_AT_START, most_replicas * settings.tensor_parallel_size),
                num_gpus=0 if importlib.metadata.version("torch").endswith("+cpu") else None,
                object_store_memory=max(256 << 20, 8 * settings.max_body_bytes),
                include_dashboard=False,
                **ray_private.metrics_options(settings.metrics_port),
            )
            janitor.watch_new_processes()
            restore_home()
            _check_gpus(settings, int(ray.cluster_resources().get("GPU", 0)))
            with exiting_if_the_cluster_dies(janitor):
                yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    if address == "local":  # Ray's word for a new cluster, which would not be private
        raise SetupError("ray_address must name a running cluster. Leave it out to start one.")
    refusal = f"Cannot join the Ray cluster at ray_address {address}"
    try:
        _check_reachable(address)
    except (OSError, ValueError) as error:
        raise SetupError(f"{refusal}: {error}.") from None
    import ray

    try:
        _init(address=address)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"{refusal}: {reason}") from None
    try:
        with _environment(DIRECT_GRPC):
            yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail at once on a wrong address, which Ray would retry for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.scheme:
        raise ValueError("give the head's HOST:PORT, or auto, and run this on one of the cluster's nodes")
    if parts.port is not None:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


def _init(**options: Any) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(logging_level=logging.ERROR, **options)
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would skip the draining of requests


def _check_gpus(settings: Settings, gpus: int) -> None:
    """A private cluster cannot grow, so a replica without a GPU would stay pending for ever."""
    if settings.device == "cuda" and gpus == 0:
        raise SetupError("device is cuda, but this machine has no GPU that torch can use.")
    if settings.device == "cpu" or settings.kernels == "numba" or gpus == 0:
        return
    if (shards := settings.tensor_parallel_size) > gpus:
        raise SetupError(
            f"tensor_parallel_size is {shards}, but each shard needs a GPU and this machine has {gpus}."
        )
    for name in ("replicas", "max_replicas"):
        if (count := getattr(settings, name) or 0) * shards > gpus:
            needs = "a GPU" if shards == 1 else f"{shards} GPUs"
            raise SetupError(
                f"{name} is {count}, but each replica needs {needs} and this machine has {gpus}."
            )


def _real_home() -> dict[str, str]:
    """Ray's processes get another HOME, and must still find the user's packages, models and hub token."""
    return {
        REAL_HOME: str(Path.home()),
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }


@contextmanager
def _without_wakeup_preemption() -> Iterator[None]:
    """Ray's threads wake some 2,000 times a second, and each wake-up would preempt a CPU kernel's thread.

    Under SCHED_BATCH, which Ray's processes inherit, a thread keeps its CPU share but does not preempt.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # only Linux has it, and a sandbox may refuse
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _cleaned_up_on_exit(folder: Path) -> Iterator[Janitor]:
    import ray

    janitor = Janitor(folder)
    try:
        yield janitor
    finally:
        handlers = {
            number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)
        }
        janitor.watch_new_processes()
        ray.shutdown()
        janitor.clean_up()
        for number, handler in handlers.items():
            signal.signal(number, handler)
