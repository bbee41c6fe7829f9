"""Loads an engine in one of Ray's processes. The imports are late, to keep torch out of the driver."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.served_adapters import add_adapters
from sameseed.core.settings import Settings
from sameseed.deployments.state_store import get_adapter
from sameseed.frontend.admin.state import ServerState

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine
    from sameseed.workers.link import Link
    from sameseed.workers.model.shard import Shard
    from sameseed.workers.weight_updates import WeightUpdates


def load(
    settings: Settings, report: Callable[[str], None] = lambda _: None, shard: "Shard | None" = None
) -> "Engine":
    _forget_rays_thread_count()
    from sameseed.workers.startup import load_engine

    checkpoint = open_checkpoint(settings.model, settings.revision, weights=True)
    engine = load_engine(settings, checkpoint, report, shard)
    engine.runner.claim_memory(whole=settings.kv_cache_tokens is not None)
    return engine


def add_first_adapters(engine: "Engine", settings: Settings, first: ServerState) -> ServerState:
    """Returns `first` without the adapters that the admin routes have dropped since."""
    kept = {}
    for name, stored in first.adapters.items():
        if adapter := get_adapter(stored):
            add_adapters(engine, settings, {name: adapter})
            kept[name] = stored
        elif not settings.admin_routes:
            raise SetupError(f"The cluster has lost the adapter {name!r}. Deploy the application again.")
    return replace(first, adapters=kept)


def weight_updates(engine: "Engine", settings: Settings) -> "WeightUpdates":
    from sameseed.workers.weight_updates import WeightUpdates

    return WeightUpdates(settings, open_checkpoint(settings.model, settings.revision, weights=True), engine)


def meet(settings: Settings, folder: Path, rank: int) -> "Link":
    _forget_rays_thread_count()
    from sameseed.workers.link import Link

    return Link(folder, rank, settings.tensor_parallel_size, settings.device)


def _forget_rays_thread_count() -> None:
    """Ray sets it from `num_cpus`, which we use only for placement."""
    os.environ.pop("OMP_NUM_THREADS", None)
