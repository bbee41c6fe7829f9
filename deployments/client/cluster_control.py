"""The admin routes' `Control` on a Serve cluster.

A change is checked by the engines, then committed to the `StateStore`, then waited for. Only the commit
changes anything, and every process follows the store by itself. So any of them may die at any point.
"""

import asyncio
import contextvars
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

from msgspec.structs import replace
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from sameseed.core.checkpoint.adapter import Adapter
from sameseed.core.errors import RequestError
from sameseed.core.settings import Settings
from sameseed.deployments import ray_private, state_store
from sameseed.deployments.calls import Order, Report
from sameseed.frontend.admin.state import PauseMode, ServerState, Weights
from sameseed.frontend.service.backend import Backend

RETRY_SECONDS = 0.25


class ClusterControl:
    def __init__(
        self, settings: Settings, first: ServerState, engines: DeploymentHandle[Any], backend: Backend
    ) -> None:
        self._settings, self._launch, self._backend = settings, first.launch, backend
        self._store = state_store.StateStore(first)
        self._engines = ray_private.over_actor_calls(engines)

    async def state(self) -> ServerState:
        return await self._store.read()

    async def load_adapter(self, name: str, adapter: Adapter, *, in_place: bool) -> None:
        stored = await asyncio.to_thread(state_store.put_adapter, self._launch, adapter)
        async with _if_refused(lambda: state_store.drop_adapter(stored)):
            if problem := await self._problem_with(stored):
                raise RequestError(f"lora_path: {problem}.", "lora_path")
            await self._store.change(lambda state: state.with_adapter(name, stored, in_place=in_place))
        await self._tell("settle")

    async def unload_adapter(self, name: str) -> None:
        await self._store.change(lambda state: state.without_adapter(name))
        await self._tell("settle")

    async def pause(self, mode: PauseMode | None) -> None:
        await self._store.change(lambda state: replace(state, pause=mode))
        await self._tell("settle pause" if mode else "settle")

    async def update_weights(self, weights: Weights, version: str | None) -> int:
        async with _if_refused(lambda: _delete(weights)):
            if problem := await self._problem_with(weights):
                message = f"model_path: {problem.replace(weights.folder, weights.source)}."
                raise RequestError(message, "model_path")
        before = await self._store.change(
            lambda state: replace(state, weights=weights, weight_version=version or state.weight_version)
        )
        reports = await self._tell("settle weights")
        await asyncio.to_thread(_delete, before.weights)
        return sum(report.held_by_update for report in reports)

    async def clear_cache(self) -> None:
        await self._tell("clear cache")

    async def open_requests(self) -> int:
        return sum(report.open_requests for report in await self._tell("report"))

    async def dtype(self) -> str:
        return (await self._ask("report"))[0].dtype

    async def _problem_with(self, candidate: Order) -> str | None:
        return next((each.problem.rstrip(".") for each in await self._ask(candidate) if each.problem), None)

    async def _ask(self, order: Order) -> list[Report]:
        """As `_tell`, but if no engine runs this waits for one."""
        try:
            async with asyncio.timeout(seconds := self._settings.replica_timeout):
                while not (reports := await self._tell(order)):
                    # The autoscaler counts this call, but no broadcast.
                    probe = await self._backend.generate([], request_id="admin", stream=False, interval=None)
                    await probe.aclose()
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            message = (
                f"The engines did not answer within replica_timeout, {seconds:g} s. Nothing has changed."
            )
            raise RequestError(message, status=HTTPStatus.SERVICE_UNAVAILABLE, code="no_replica") from None
        return reports

    async def _tell(self, order: Order) -> list[Report]:
        """The reports of all running engines of this launch. One that dies meanwhile gives none.

        Orders may be repeated. So after a silence all are asked again, until Serve has taken a frozen replica
        off its list.
        """
        while True:
            with suppress(TimeoutError):
                try:
                    async with asyncio.timeout(self._settings.stall_timeout):
                        # Outside the request's context, or Serve would cancel the calls if the client left.
                        calls = contextvars.Context().run(
                            self._engines.broadcast, "obey", self._launch, order
                        )
                        answers = await calls.results_async(return_exceptions=True)
                except DeploymentUnavailableError:
                    return []
                return [answer for answer in answers if isinstance(answer, Report)]


@asynccontextmanager
async def _if_refused(clean_up: Callable[[], None]) -> AsyncIterator[None]:
    try:
        yield
    except RequestError:
        await asyncio.to_thread(clean_up)
        raise


def _delete(weights: Weights | None) -> None:
    if weights:
        shutil.rmtree(weights.folder, ignore_errors=True)
