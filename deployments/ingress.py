"""The deployment that serves HTTP: the frontend, with the engine replicas as its backend."""

from typing import Any

from msgspec.structs import replace
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import Settings
from sameseed.core.settings.configuration import read_environment
from sameseed.deployments.client.cluster_backend import ClusterBackend
from sameseed.deployments.cluster.replica_process import prepare_process, without_torch


class Ingress:
    def __init__(
        self,
        settings: Settings,
        engines: DeploymentHandle[Any],
        bias_cache: DeploymentHandle[Any],
        prefer_node_keys: bool,
    ) -> None:
        prepare_process()
        # Under a Serve config, `settings.api_key` came from the environment in which `build` ran, and may
        # have been revoked since. So there the keys in this node's environment come first.
        node_keys = read_environment().get("api_key", ())
        keys = (node_keys or settings.api_key) if prefer_node_keys else (settings.api_key or node_keys)
        self._settings = replace(settings, api_key=keys)
        self._backend = ClusterBackend(settings, engines, bias_cache)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        with without_torch():
            from sameseed.frontend.http import build_web_app  # late, to keep it out of the driver

            checkpoint = open_checkpoint(self._settings.model, self._settings.revision)
            return build_web_app(self._settings, checkpoint, self._backend)
