"""The deployment that clients talk to."""

from typing import Any

from msgspec.structs import replace
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from sameseed.deployments.cluster_backend import ClusterBackend
from sameseed.deployments.replica_process import prepare_process, without_torch
from sameseed.protocol.checkpoint import open_checkpoint
from sameseed.protocol.configuration import read_environment
from sameseed.protocol.settings import Settings


class Ingress:
    def __init__(
        self, settings: Settings, engines: DeploymentHandle[Any], bias_cache: DeploymentHandle[Any]
    ) -> None:
        prepare_process()
        # Keys stay out of a Serve config, and only the nodes that run an ingress need have them.
        self._settings = replace(settings, api_key=settings.api_key or read_environment().get("api_key", ()))
        self._backend = ClusterBackend(settings, engines, bias_cache)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        with without_torch():
            from sameseed.deployments.web import build_web_app  # the driver imports this file too

            checkpoint = open_checkpoint(self._settings.model, self._settings.revision)
            return build_web_app(self._settings, checkpoint, self._backend)
