"""An engine replica's side of the admin routes: it follows the `ServerState`, and admits calls by it.

Weights are swapped only while no call is admitted. So every reply is written by one version.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.deployments.calls import Order, Report, Submission
from sameseed.deployments.engine.engine_thread import EngineThread, Mode
from sameseed.deployments.engine.mailbox import Mailbox
from sameseed.deployments.state_store import StateStore, get_adapter
from sameseed.frontend.admin.state import ServerState, StoredAdapter, Weights

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine
    from sameseed.workers.weight_updates import WeightUpdates

logger = logging.getLogger(__name__)

POLL_SECONDS = 1.0


class Changes:
    """`engine` must have the adapters of `first`."""

    def __init__(
        self,
        settings: Settings,
        first: ServerState,
        engine: "Engine",
        thread: EngineThread,
        updates: "WeightUpdates",
    ) -> None:
        self._engine, self._thread, self._updates = engine, thread, updates
        self._patience = settings.replica_timeout
        self._store, self._state = StateStore(first), first
        self._digests = {adapter.digest for adapter in first.stored}  # of the adapters that the engine has
        self._adapting = asyncio.Lock()
        self._weights: Weights | None = None  # those that the engine has
        self._prepared: dict[str, asyncio.Future[Any]] = {}  # by folder
        self._is_swapping = False
        self._held: set[Mailbox] = set()
        self._admitted: set[Mailbox] = set()
        self._held_by_update = 0
        self._news = asyncio.Event()  # set, and replaced, whenever any of the above changes

    async def start(self) -> None:
        await self._catch_up()
        while self._awaits_weights:
            await self._take_weights()

    async def follow(self) -> None:
        """Runs for ever. If it raises, the engine cannot be trusted."""
        await asyncio.gather(self._poll(), self._follow_weights())

    async def admit(self, submission: Submission, mailbox: Mailbox) -> bool:
        """Wait for the call's turn. False if the server is paused and refuses it. Always `release` it."""
        await self._catch_up()
        self._held.add(mailbox)
        await self._until(lambda: self._refuses(submission) or not self._holds(submission))
        self._held.remove(mailbox)
        if not self._refuses(submission):
            self._admitted.add(mailbox)
        return mailbox in self._admitted

    def release(self, mailbox: Mailbox) -> None:
        self._held.discard(mailbox)
        self._admitted.discard(mailbox)
        if not self._admitted:
            self._announce()

    async def obey(self, order: Order) -> Report:
        problem = None
        await self._catch_up()
        match order:
            case StoredAdapter() | Weights():
                problem = await self._check(order)
            case "settle pause":
                await self._until(lambda: self._state.pause in (None, "keep") or not self._admitted)
                await self._thread.call(lambda: None)  # the step that was running has ended
            case "settle weights":
                await self._until(lambda: not self._awaits_weights)
            case "clear cache":
                await self._thread.call(self._engine.clear_cache)
        open_requests = len(self._held) + len(self._admitted)
        return Report(str(self._engine.decoder.dtype), open_requests, self._held_by_update, problem)

    @property
    def _awaits_weights(self) -> bool:
        return self._is_swapping or self._state.weights != self._weights

    def _refuses(self, submission: Submission) -> bool:
        return self._state.pause == "abort" or (self._state.pause == "wait" and not submission.fingerprint)

    def _holds(self, submission: Submission) -> bool:
        """A reply that began on a lost replica joins those that run here, if they have its weights."""
        if submission.fingerprint is None:
            return self._awaits_weights or self._state.pause == "keep"
        has_its_weights = submission.fingerprint == self._engine.fingerprint and not self._is_swapping
        return self._awaits_weights and not has_its_weights

    async def _check(self, candidate: StoredAdapter | Weights) -> str | None:
        try:
            if isinstance(candidate, Weights):
                await self._prepare(candidate)
            else:
                async with self._adapting:
                    await self._add(candidate)
        except SetupError as error:
            return str(error)
        except (
            Exception
        ) as error:  # unreported, it would pass for this replica's death, and the change be made
            logger.exception("A change could not be checked.")
            return f"an engine could not load it: {type(error).__name__}"
        return None

    async def _poll(self) -> None:
        """Orders miss a replica that is draining, or whose ingress has died in the middle of a change."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._catch_up()
            self._forget_deleted_weights()

    def _forget_deleted_weights(self) -> None:
        self._prepared = {folder: each for folder, each in self._prepared.items() if Path(folder).exists()}

    async def _catch_up(self) -> None:
        if (await self._store.read()).number > self._state.number:
            await asyncio.shield(self._adopt_latest())

    async def _adopt_latest(self) -> None:
        async with self._adapting:
            if (state := self._store.latest) is self._state:
                return
            for adapter in state.stored:
                await self._add(adapter)
            for digest in self._digests - {adapter.digest for adapter in state.stored}:
                self._engine.remove_adapter(digest)
                self._digests.remove(digest)
            self._state = state
            self._steer()

    async def _add(self, stored: StoredAdapter) -> None:
        if stored.digest not in self._digests and (adapter := await asyncio.to_thread(get_adapter, stored)):
            await asyncio.to_thread(self._engine.add_adapter, adapter)
            self._digests.add(stored.digest)

    async def _follow_weights(self) -> None:
        while True:
            await self._until(lambda: self._awaits_weights)
            await self._take_weights()

    async def _take_weights(self) -> None:
        weights = self._state.weights
        assert weights is not None
        try:
            update = await asyncio.wait_for(self._prepare(weights), self._patience)
        except SetupError:
            await self._catch_up()
            if self._state.weights == weights:
                raise
            return  # newer weights have come, and this copy was deleted
        await self._until(lambda: not self._admitted)
        self._is_swapping = True
        await asyncio.wait_for(
            self._thread.call_when_idle(partial(self._updates.apply, update)), self._patience
        )
        self._weights, self._is_swapping, self._held_by_update = weights, False, len(self._held)
        self._steer()

    async def _prepare(self, weights: Weights) -> Any:
        if weights.folder not in self._prepared:
            preparing = asyncio.to_thread(self._updates.prepare, weights.folder)
            self._prepared[weights.folder] = asyncio.ensure_future(preparing)
        return await asyncio.shield(self._prepared[weights.folder])

    def _steer(self) -> None:
        """New weights wait for the running replies, so those go on even in a pause."""
        state, mode = self._state, Mode.RUN
        if state.pause == "abort" or (self._awaits_weights and state.weights and state.weights.abort):
            mode = Mode.ABORT
        elif state.pause == "keep" and not self._awaits_weights:
            mode = Mode.FREEZE
        self._thread.set_mode(mode)
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._news.wait()
