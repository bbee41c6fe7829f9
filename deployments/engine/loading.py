"""Loads an engine in one of Ray's processes. The imports are late, to keep torch out of the driver."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import Settings

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine
    from sameseed.workers.link import Link
    from sameseed.workers.model.shard import Shard


def load(
    settings: Settings, report: Callable[[str], None] = lambda _: None, shard: "Shard | None" = None
) -> "Engine":
    _forget_rays_thread_count()
    from sameseed.workers.startup import load_engine

    checkpoint = open_checkpoint(settings.model, settings.revision, weights=True)
    engine = load_engine(settings, checkpoint, report, shard)
    engine.runner.claim_memory(whole=settings.kv_cache_tokens is not None)
    return engine


def meet(settings: Settings, folder: Path, rank: int) -> "Link":
    _forget_rays_thread_count()
    from sameseed.workers.link import Link

    return Link(folder, rank, settings.tensor_parallel_size, settings.device)


def _forget_rays_thread_count() -> None:
    """Ray sets it from `num_cpus`, which we use only for placement."""
    os.environ.pop("OMP_NUM_THREADS", None)
