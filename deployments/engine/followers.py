"""The other shards of an engine replica: actors in its placement group, which end with it."""

import asyncio
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.deployments.cluster.replica_process import prepare_process
from sameseed.deployments.engine.loading import load, meet

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine


def shard_resources(settings: Settings) -> dict[str, int]:
    return {"num_cpus": 0, "num_gpus": 1} if settings.device == "cuda" else {"num_cpus": 1}


class EngineShard:
    def follow(self, settings: Settings, folder: Path, rank: int) -> None:
        prepare_process(settings.log_format)
        link = meet(settings, folder, rank)
        link.follow(load(settings, shard=link.shard).runner)

    def ping(self) -> None:
        """It is answered on a second thread, even in the middle of a step."""


class Followers:
    """With one shard there are none."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        shard: Any = ray.remote(EngineShard).options(max_concurrency=2, **shard_resources(settings))
        self._actors = [shard.remote() for _ in range(1, settings.tensor_parallel_size)]
        self._runs: list[asyncio.Future[None]] = []

    async def load_together(self, report: Callable[[str], None]) -> "Engine":
        """The leading engine. If any shard fails to start, this raises its error."""
        if not self._actors:
            return load(self._settings, report)
        with tempfile.TemporaryDirectory(
            prefix="shards", dir="/tmp"
        ) as name:  # a socket's path must be short
            folder = Path(name)
            for rank, actor in enumerate(self._actors, start=1):
                self._runs.append(asyncio.ensure_future(actor.follow.remote(self._settings, folder, rank)))
            link = await self._unless_one_fails(lambda: meet(self._settings, folder, 0))
        engine: Engine = await self._unless_one_fails(lambda: load(self._settings, report, link.shard))
        engine.followers.extend(link.senders)
        return engine

    async def trouble(self) -> str | None:
        """What is wrong, if a shard has ended or has not answered within `stall_timeout`."""
        for rank, (actor, run) in enumerate(zip(self._actors, self._runs, strict=True), start=1):
            try:
                await asyncio.wait_for(
                    run if run.done() else actor.ping.remote(), self._settings.stall_timeout
                )
            except TimeoutError:
                return f"Shard {rank} has been silent for stall_timeout."
            except RayError as error:
                return f"Shard {rank} has failed: {error}"
        return None

    async def _unless_one_fails(self, work: Callable[[], Any]) -> Any:
        """`work` would wait for a failed shard, so it runs on a thread that can be left behind."""
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, name="loading", daemon=True).start()
        own = asyncio.wrap_future(result)
        done, _ = await asyncio.wait([own, *self._runs], return_when=asyncio.FIRST_COMPLETED)
        try:
            return done.pop().result()
        except SetupError as error:  # Ray wraps a follower's error in its traceback
            raise getattr(error, "cause", error) from None
