"""Runs a batch's lines on Serve: it deploys the engines and the bias cache, and calls them itself."""

import asyncio
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.checkpoint.adapter import Adapter
from sameseed.core.errors import RequestError, SetupError
from sameseed.core.fingerprint import derived
from sameseed.core.settings import Settings
from sameseed.deployments import app, launches, ray_private
from sameseed.deployments.bias_cache.bias_cache import BiasCache
from sameseed.deployments.client.cluster_backend import ClusterBackend
from sameseed.deployments.cluster.launch import SERVE_LOGGING, running
from sameseed.deployments.cluster.replica_process import without_torch
from sameseed.frontend.admin.state import ServerState
from sameseed.frontend.batch.feeder import Feeder
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.batch.tally import Tally
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.service.service import BufferedResponse, Service
from sameseed.workers.scheduling.defaults import default_slots

# One line runs in each slot and one waits. That is above the autoscaler's target, so it adds replicas.
LINES_PER_SLOT = 2
REPLICA_POLL_SECONDS = 2.0


class BiasCacheAtTheRoot(BiasCache):
    """Serve deploys only what is bound to the root deployment. Binding the engines here saves a process."""

    def __init__(self, capacity: int, engines: Any) -> None:
        super().__init__(capacity)


def run_on_replicas(
    lines: Iterator[Line],
    tally: Tally,
    name: str,
    settings: Settings,
    checkpoint: Checkpoint,
    adapters: Mapping[str, Adapter],
    report: Callable[[str], None],
) -> None:
    # The feeder already limits the lines in flight, so replicas need no queue limit.
    settings = replace(app.resolve(settings, checkpoint), max_queue=app.UNLIMITED_REQUESTS)
    first = launches.begin(adapters)
    application = _application(settings, first)
    with _serve_started(settings), running(application, name, settings, report=report, route_prefix=None):
        try:
            asyncio.run(_feed(lines, tally, name, settings, checkpoint, first))
        except* SetupError as errors:
            raise _first(errors) from None
        finally:
            # Ray kills a stopped job after 3 s, so save the results without waiting for replicas to exit.
            with suppress(RayError):
                ray_private.delete_without_waiting(name)
            tally.output.save()


def _application(settings: Settings, first: ServerState) -> serve.Application:
    root = serve.deployment(
        BiasCacheAtTheRoot,
        name="BiasCache",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=app.UNLIMITED_REQUESTS,
        graceful_shutdown_wait_loop_s=0.2,
    )
    return root.bind(settings.bias_cache_bytes, app.engines(settings, first))


@contextmanager
def _serve_started(settings: Settings) -> Iterator[None]:
    """Start Serve without proxies if none runs. No server could use it, so the last job shuts it down."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if not ray_private.serve_is_running():
        serve.start(proxy_location="Disabled", logging_config=SERVE_LOGGING)
    try:
        yield
    finally:
        with suppress(RayError):
            status = serve.status()
            if settings.ray_address and not status.applications and not status.proxies:
                serve.shutdown()


async def _feed(
    lines: Iterator[Line],
    tally: Tally,
    name: str,
    settings: Settings,
    checkpoint: Checkpoint,
    first: ServerState,
) -> None:
    async with _handles(name) as (engines, bias_cache), asyncio.TaskGroup() as tasks:
        with without_torch():
            backend = ClusterBackend(settings, engines, bias_cache, first.launch)
            service = Service(ServedModel(settings, checkpoint, first.digests), backend)
        if tally.output.ledger.fingerprints:
            base, model = await _fingerprint(service), service.model
            tally.warn_if_new(*(derived(base, model.adapter_of(each)) for each in model.all_names))
        feeder = Feeder(partial(_answer, service), tally.add)
        background = [
            tasks.create_task(each) for each in (_follow_replicas(feeder, name, settings), tally.keep())
        ]
        with _sigterm_as_sigint():
            await feeder.feed(lines)
        for task in background:
            task.cancel()


@asynccontextmanager
async def _handles(name: str) -> AsyncIterator[list[DeploymentHandle[Any]]]:
    """Handles to both deployments. Their routers run in this event loop, so must stop before it closes."""
    handles = [serve.get_deployment_handle(each, name) for each in ("EngineReplica", "BiasCache")]
    try:
        yield handles
    finally:
        await ray_private.shut_down_handles()


@contextmanager
def _sigterm_as_sigint() -> Iterator[None]:
    """Give SIGTERM asyncio's SIGINT handler, which cancels the main task rather than raise in any task."""
    before = signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


async def _fingerprint(service: Service) -> str:
    """Ask an engine, by a call with no requests: only it knows its device, kernels and libraries."""
    try:
        generation = await service.backend.generate([], request_id="probe", stream=False, interval=None)
    except RequestError as error:
        raise SetupError(error.message) from None
    await generation.aclose()
    return generation.fingerprint


async def _answer(service: Service, url: str, body: bytes) -> BufferedResponse:
    answered = await service.answer(url, body)
    if answered.status == HTTPStatus.SERVICE_UNAVAILABLE:
        error = msgspec.json.decode(answered.body)["error"]
        if error["code"] == "no_replica":  # each remaining line would also wait, and then fail
            raise SetupError(f"{error['message']} Run the same command again to resume.")
    return answered


async def _follow_replicas(feeder: Feeder, name: str, settings: Settings) -> None:
    room = LINES_PER_SLOT * (settings.max_slots or default_slots(settings.device))
    feeder.resize(room * (settings.replicas or 1))
    while settings.max_replicas:
        feeder.resize(room * max(1, await asyncio.to_thread(_running_replicas, name)))
        await asyncio.sleep(REPLICA_POLL_SECONDS)


def _running_replicas(name: str) -> int:
    application = serve.status().applications.get(name)
    engines = application.deployments.get("EngineReplica") if application else None
    return (
        sum(count for state, count in engines.replica_states.items() if state == "RUNNING") if engines else 0
    )


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
