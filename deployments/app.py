"""The Serve application: an ingress in front of the engines and the bias cache."""

from typing import Any

import ray
from msgspec.structs import replace
from ray import serve

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.served_adapters import with_adapters
from sameseed.core.settings import Settings
from sameseed.deployments import launches
from sameseed.deployments.bias_cache.bias_cache import BiasCache
from sameseed.deployments.calls import keeps_state, slots_of
from sameseed.deployments.client.router import CallerChoosesRouter
from sameseed.deployments.engine.engine_replica import EngineReplica
from sameseed.deployments.engine.followers import shard_resources
from sameseed.deployments.ingress import Ingress
from sameseed.deployments.preflight import check_model, check_serve_args
from sameseed.frontend.admin.state import ServerState
from sameseed.workers.scheduling.defaults import DEFAULT_ADAPTERS

# An engine refuses overload itself, with a 429. At Serve's own limit, requests would queue without bound.
UNLIMITED_REQUESTS = 100_000
# The autoscaler's targets for one engine replica and for one ingress.
TARGET_SHARE_OF_SLOTS = 0.8
TARGET_REQUESTS_PER_INGRESS = 128
LONGEST_INGRESS_DRAIN = 3600.0


def build(args: dict[str, Any]) -> serve.Application:
    """The builder for a Serve config file, as `sameseed.deployments.app:build`. Its `args` are settings."""
    settings = check_serve_args(args)
    checkpoint = check_model(settings, weights=False)
    settings, adapters = with_adapters(settings, checkpoint)
    if keeps_state(settings) and ray.is_initialized():
        launches.forget_deleted()
    elif adapters:
        raise SetupError("The cluster keeps the adapters, so deploy a config file, or call ray.init() first.")
    first = launches.begin(adapters, config=(_without_keys(settings), checkpoint.identity))
    return http_application(settings, checkpoint, first, prefer_node_keys=True)


def http_application(
    settings: Settings, checkpoint: Checkpoint, first: ServerState, *, prefer_node_keys: bool = False
) -> serve.Application:
    settings = resolve(settings, checkpoint)
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        ray_actor_options={"num_cpus": 0},
        # A client's connection cannot move to another ingress, so draining allows for the longest request.
        graceful_shutdown_timeout_s=settings.request_timeout or LONGEST_INGRESS_DRAIN,
        max_surge_percent=100,
        # Short, since requests cannot avoid a frozen ingress.
        health_check_timeout_s=max(2, settings.stall_timeout / 5),
        **_ingress_scale(settings),
        **_common_options(),
    )
    application: serve.Application = ingress.bind(
        settings, first, engines(settings, first, behind_ingress=True), bias_cache(settings), prefer_node_keys
    )
    return application


def resolve(settings: Settings, checkpoint: Checkpoint) -> Settings:
    """Fix the revision, device and replica count now, so that replicas started later get the same ones."""
    gpus = int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else 0
    on_gpus = gpus > 0 and settings.kernels != "numba"
    device = settings.device if settings.device != "auto" else "cuda" if on_gpus else "cpu"
    replicas = settings.replicas or (max(gpus // settings.tensor_parallel_size, 1) if device == "cuda" else 1)
    return replace(
        settings,
        revision=checkpoint.revision,
        device=device,
        max_adapters=settings.max_adapters or (DEFAULT_ADAPTERS if settings.admin_routes else None),
        replicas=None if settings.max_replicas else replicas,
    )


def engines(settings: Settings, first: ServerState, *, behind_ingress: bool = False) -> serve.Application:
    """The engine deployment, for resolved settings."""
    deployment = serve.deployment(
        EngineReplica,
        ray_actor_options=shard_resources(settings),
        request_router_config={"request_router_class": CallerChoosesRouter},
        graceful_shutdown_timeout_s=settings.drain_timeout,
        max_surge_percent=settings.max_surge_percent if behind_ingress else 0,
        # A frozen engine is replaced soon after its streams have left it.
        health_check_timeout_s=max(3, settings.stall_timeout / 3),
        **_placement(settings),
        **_engine_scale(settings),
        **_common_options(),
    )
    return deployment.bind(_without_keys(settings), first, behind_ingress)


def bias_cache(settings: Settings) -> serve.Application:
    deployment = serve.deployment(BiasCache, ray_actor_options={"num_cpus": 0}, **_common_options())
    return deployment.bind(settings.bias_cache_bytes)


def _without_keys(settings: Settings) -> Settings:
    return replace(settings, api_key=(), admin_key=())


def _common_options() -> dict[str, Any]:
    return {
        "max_ongoing_requests": UNLIMITED_REQUESTS,
        "graceful_shutdown_wait_loop_s": 0.2,
        "max_constructor_retry_count": 3,
        "health_check_period_s": 1,  # Serve replaces a replica when three checks in a row time out
    }


def _placement(settings: Settings) -> dict[str, Any]:
    """A replica's shards are on one machine, and all get their devices or none does."""
    if settings.tensor_parallel_size == 1:
        return {}
    bundles = [{"GPU" if settings.device == "cuda" else "CPU": 1}] * settings.tensor_parallel_size
    return {"placement_group_bundles": bundles, "placement_group_strategy": "STRICT_PACK"}


def _engine_scale(settings: Settings) -> dict[str, Any]:
    if settings.max_replicas is None:
        return {"num_replicas": settings.replicas}
    fewest = 1 if settings.min_replicas is None else settings.min_replicas
    return _autoscaling(settings, fewest, settings.max_replicas, TARGET_SHARE_OF_SLOTS * slots_of(settings))


def _ingress_scale(settings: Settings) -> dict[str, Any]:
    if settings.max_ingress_replicas is None:
        return {"num_replicas": settings.ingress_replicas}
    fewest, most = settings.ingress_replicas, settings.max_ingress_replicas
    return _autoscaling(settings, fewest, most, TARGET_REQUESTS_PER_INGRESS)


def _autoscaling(settings: Settings, fewest: int, most: int, target: float) -> dict[str, Any]:
    interval = min(max(settings.upscale_delay / 4, 0.25), 10)
    config = {
        "min_replicas": fewest,
        "initial_replicas": max(fewest, 1),  # so that a model that cannot load is found at start-up
        "max_replicas": most,
        "target_ongoing_requests": target,
        "upscale_delay_s": settings.upscale_delay,
        "downscale_delay_s": settings.downscale_delay,
        "metrics_interval_s": interval,
        "look_back_period_s": 4 * interval,
    }
    return {"autoscaling_config": config}
