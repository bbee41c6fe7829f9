"""Deploying an application from a driver, and watching it."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.deployments import launches, ray_private
from sameseed.deployments.calls import keeps_state
from sameseed.deployments.cluster import progress, takedown
from sameseed.deployments.preflight import check_port

POLL_SECONDS = 0.4
PENDING_NOTICE_SECONDS = 60  # after this long with no engine started, we say that the cluster has no room
HEALTH_POLL_SECONDS = 10
OWNERS = "sameseed-owners"  # for each application, a token of the driver that deployed it last
TROUBLED = ("UNHEALTHY", "DEPLOY_FAILED")
SERVE_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def serving_http(settings: Settings) -> Iterator[None]:
    """Have Serve listen where the settings say. A Serve that was running already is left running."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if ray_private.serve_is_running():
        _check_listening(settings)
        yield
        return
    if settings.ray_address:
        check_port("port", settings.host, settings.port)
    serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=SERVE_LOGGING)
    try:
        yield
    finally:
        if settings.ray_address and not _is_in_use():
            serve.shutdown()


@contextmanager
def running(
    application: serve.Application,
    name: str,
    settings: Settings,
    *,
    report: Callable[[str], None],
    route_prefix: str | None = "/",
) -> Iterator[None]:
    """Deploy, as an update of any application of this name, and take it down at the end."""
    target = serve.RunTarget(application, name=name, route_prefix=route_prefix, logging_config=SERVE_LOGGING)
    before = serve.status().applications.get(name)
    predecessor, token = ray_private.kv_get(OWNERS, name), secrets.token_hex()
    ray_private.kv_put(OWNERS, name, token)
    try:
        _deploy(target)
        _wait_until_running(name, before, report)
    except BaseException:
        if before and route_prefix:
            ray_private.kv_put(OWNERS, name, predecessor or "")
            report("The update is unfinished. The replicas that it has not replaced keep serving.")
        elif settings.ray_address:
            takedown.delete(name, 0)
            _forget_state(name, settings)
        raise
    try:
        yield
    finally:
        # A private cluster ends with us. On another, a later driver may have taken the application over.
        if not settings.ray_address or ray_private.kv_get(OWNERS, name) == token:
            if route_prefix:
                report("Finishing open requests. Interrupt again to stop at once.")
                takedown.drain(name, settings.drain_timeout)
            if settings.ray_address:
                takedown.delete(name, settings.drain_timeout)
            _forget_state(name, settings)


def _forget_state(name: str, settings: Settings) -> None:
    if keeps_state(settings):
        with suppress(RayError):
            launches.forget_all(name)


def report_health(name: str, report: Callable[[str], None]) -> None:
    """Report each change in a deployment's health until the application is deleted.

    Serve's status is the only place that says why a replacement replica fails to start.
    """
    known: dict[str, str] = {}
    while status := serve.status().applications.get(name):
        for part, deployment in status.deployments.items():
            trouble = _last_line(deployment.message) if deployment.status in TROUBLED else ""
            if trouble != known.get(part, ""):
                report(f"{part}: {trouble or 'healthy again'}")
            known[part] = trouble
        time.sleep(HEALTH_POLL_SECONDS)
    raise SetupError(f"The application {name} was deleted from the cluster.")


def _check_listening(settings: Settings) -> None:
    """A Serve that is running keeps its HTTP options, and would ignore ours."""
    if (address := ray_private.serve_http_address()) is None:
        raise SetupError("Serve already runs on this cluster without HTTP, as a batch job starts it.")
    host, port = address
    if (host, port) != (settings.host, settings.port):
        raise SetupError(f"Serve already runs on this cluster with host {host} and port {port}. Use those.")


def _is_in_use() -> bool:
    return any(each.status != ApplicationStatus.DELETING for each in serve.status().applications.values())


def _deploy(target: serve.RunTarget) -> None:
    progress.clear(target.name)
    try:
        serve.run_many(
            [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )
    except RayServeException as error:
        raise SetupError(f"Serve refused the application: {_last_line(str(error))}") from None


def _wait_until_running(name: str, before: Any, report: Callable[[str], None]) -> None:
    shown: set[str] = set()
    started = time.monotonic()
    while (status := serve.status().applications[name]).status != ApplicationStatus.RUNNING:
        _raise_if_failed(status, before, report)
        stage = progress.read(name)
        if stage is None and time.monotonic() > started + PENDING_NOTICE_SECONDS:
            stage = "waiting for the cluster to make room"
            stage += ". With no spare GPU, an update needs max_surge_percent 0" if before else ""
        if stage is not None and stage not in shown:
            shown.add(stage)
            report(f"Engine: {stage}")
        time.sleep(POLL_SECONDS)


def _raise_if_failed(status: Any, before: Any, report: Callable[[str], None]) -> None:
    """Stop at a replica's first `SetupError`, which Serve would retry and show only inside a traceback."""
    # For a moment after a deploy, Serve still shows the failures of the one before.
    earlier = {each.message for each in before.deployments.values()} if before else set()
    changed = {name: each for name, each in status.deployments.items() if each.message not in earlier}
    for name, deployment in changed.items():
        if refusals := re.findall(r"\bSetupError: (.+)", deployment.message):
            raise SetupError(refusals[-1])
        if deployment.status == "DEPLOY_FAILED":
            report(deployment.message)  # an unexpected error, so show its whole traceback
            raise SetupError(f"{name} failed to start: {_last_line(deployment.message)}")
    if status.status == ApplicationStatus.DEPLOY_FAILED:
        raise SetupError(f"The application failed to start: {_last_line(status.message)}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
