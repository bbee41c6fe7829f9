"""The deployment that runs the engines. Each replica has one, on its GPUs or on a machine's CPU cores."""

import asyncio
import itertools
import logging
import os
import sys
import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, NoReturn

from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.core.messages import Failure, Request
from sameseed.core.settings import Settings
from sameseed.deployments import launches
from sameseed.deployments.calls import (
    HEARTBEATS_PER_STALL_TIMEOUT,
    HELD,
    EngineMessage,
    Order,
    OutputBatches,
    Refusal,
    Report,
    Submission,
    planning_digest,
)
from sameseed.deployments.cluster import progress, rollout
from sameseed.deployments.cluster.replica_process import prepare_process
from sameseed.deployments.engine import loading
from sameseed.deployments.engine.changes import Changes
from sameseed.deployments.engine.engine_thread import EngineThread
from sameseed.deployments.engine.followers import Followers
from sameseed.deployments.engine.mailbox import Mailbox
from sameseed.deployments.metrics import EngineMetrics
from sameseed.frontend.admin.state import ServerState

logger = logging.getLogger(__name__)

MESSAGE_RATES = {"cpu": 40, "cuda": 400}  # higher on a GPU, where Ray takes no CPU from the model
ADMISSION_SECONDS = 0.25  # the first message confirms admission, and waits this long to carry a token too
WATCH_SECONDS = 1.0


class EngineReplica:
    async def __init__(self, settings: Settings, first: ServerState, behind_ingress: bool) -> None:  # type: ignore[misc]
        prepare_process(settings.log_format)
        first = launches.join(first, settings)
        self._settings, self._launch = settings, first.launch
        self._digest = planning_digest(settings, first.launch)
        progress.write("starting")
        self._followers = Followers(settings)
        self._engine = await self._followers.load_together(progress.write)
        first = loading.add_first_adapters(self._engine, settings, first)
        _build_tables(self._engine)
        self._metrics = EngineMetrics()
        message_rate = settings.message_rate or MESSAGE_RATES[settings.device]
        self._thread = EngineThread(self._engine, message_rate, on_crash=lambda: _quit("The engine raised."))
        self._heartbeat = settings.stall_timeout / HEARTBEATS_PER_STALL_TIMEOUT
        self._serials = itertools.count()
        self._calls: list[Mailbox] = []  # oldest first
        self._watcher = asyncio.create_task(self._watch())
        self._changes: Changes | None = None
        if settings.admin_routes:
            updates = loading.weight_updates(self._engine, settings)
            self._changes = Changes(settings, first, self._engine, self._thread, updates)
            await self._changes.start()
            self._following = asyncio.create_task(_follow(self._changes))
        if behind_ingress:
            await rollout.wait_for_an_ingress(self._digest)

    async def generate(self, submission: Submission) -> AsyncIterator[EngineMessage]:
        if refusal := self._refusal(submission):
            yield refusal
            return
        mailbox = Mailbox(next(self._serials), submission, self._metrics)
        self._calls.append(mailbox)
        admitting = None
        try:
            if self._changes and submission.requests:  # a probe passes even in a pause
                admitting = asyncio.ensure_future(self._changes.admit(submission, mailbox))
                while not (await asyncio.wait([admitting], timeout=self._heartbeat))[0]:
                    yield HELD
                if not admitting.result():
                    yield Refusal("paused")
                    return
            async for message in self._run(submission, mailbox):
                yield message
        finally:
            self._calls.remove(mailbox)
            if mailbox.unfinished:
                self._thread.cancel(mailbox)
            if admitting and self._changes:
                admitting.cancel()
                self._changes.release(mailbox)

    async def obey(self, launch: str, order: Order) -> Report | None:
        return await self._changes.obey(order) if self._changes and launch == self._launch else None

    def _refusal(self, submission: Submission) -> Refusal | None:
        if submission.edition not in (None, self._digest):
            return Refusal("other edition")
        if not submission.skip_queue_limit and self._is_full():
            return Refusal("full")
        return None

    def _is_full(self) -> bool:
        """Whether a new call would be waiting for a slot behind `max_queue` others."""
        # Each call gets one slot before any gets a second, so a call's number of sequences does not matter.
        return len(self._calls) >= self._thread.stats.slots + self._settings.max_queue

    async def _run(self, submission: Submission, mailbox: Mailbox) -> AsyncIterator[EngineMessage]:
        if submission.fingerprint not in (None, self._engine.fingerprint):
            yield Refusal("other fingerprint")
            return
        requests = submission.requests
        if _quick_to_prepare(requests):
            sequences = self._prepare(requests, mailbox)
        else:
            preparing = asyncio.get_running_loop().run_in_executor(None, self._prepare, requests, mailbox)
            while not (await asyncio.wait([preparing], timeout=self._heartbeat))[0]:
                yield None
            sequences = preparing.result()
        if isinstance(sequences, Failure):
            yield _refusal_for(sequences, submission)
            return
        self._thread.submit(mailbox, sequences)
        timeout, more, is_timed = min(ADMISSION_SECONDS, self._heartbeat), True, False
        while more:
            batches, more = await mailbox.take(timeout)
            message = OutputBatches(self._engine.fingerprint, batches)
            if batches and not is_timed:
                message, is_timed = _with_ages(message, sequences[0].started_at, mailbox), True
            yield message
            timeout = self._heartbeat

    def _prepare(self, requests: list[Request], mailbox: Mailbox) -> list[Any] | Failure:
        try:
            named = zip(requests, mailbox.unfinished, strict=True)
            return list(self._engine.prepare_all([replace(request, id=name) for request, name in named]))
        except RequestError as error:
            return Failure(error.message, error.param, error.status)
        except Exception:  # `prepare` changes no engine state, so only this request fails
            logger.exception("A request could not be prepared.")
            return Failure("The engine could not prepare this request. Its log says why.", status=500)

    async def _watch(self) -> None:
        """Exit if a step hangs. A long prompt or queue is no hang: it makes more steps, not longer ones."""
        while True:
            if self._thread.seconds_in_this_step > self._settings.step_timeout:
                _quit(f"A step has outlasted step_timeout, {self._settings.step_timeout:g} s.")
            if trouble := await self._followers.trouble():
                _quit(trouble)
            self._metrics.report(self._thread.stats)
            await asyncio.sleep(WATCH_SECONDS)


async def _follow(changes: Changes) -> None:
    try:
        await changes.follow()
    except Exception:
        _quit("A change of adapters or weights has failed, or has outlasted replica_timeout.")


def _refusal_for(failure: Failure, submission: Submission) -> Refusal:
    """An engine's 404 is for an adapter. The ingress knew its name, so the client is not at fault."""
    if failure.status != HTTPStatus.NOT_FOUND:
        return Refusal(failure)
    if submission.fingerprint:
        return Refusal("other fingerprint")
    message = "The adapter was unloaded or replaced while the request waited."
    return Refusal(Failure(message, "model", HTTPStatus.SERVICE_UNAVAILABLE.value))


def _with_ages(message: OutputBatches, started_at: float | None, mailbox: Mailbox) -> OutputBatches:
    now = time.monotonic()
    return message.with_ages(started_at and now - started_at, now - (mailbox.first_output_at or now))


def _quick_to_prepare(requests: list[Request]) -> bool:
    """Whether to prepare on the event loop, and so not wait in the thread pool behind slow grammars."""
    plain = not any(each.grammar or each.bad_words or each.reply for each in requests)
    return plain and len(requests) <= 8 and sum(len(each.prompt) for each in requests) <= 8192


def _build_tables(engine: Any) -> None:
    from sameseed.workers.rules import build_tables  # late, to keep its libraries out of the driver

    build_tables(engine.vocabulary)


def _quit(reason: str) -> NoReturn:
    """Exit at once. A broken engine cannot drain, and exiting starts failover and replacement soonest."""
    logger.critical("%s This replica is exiting, to be replaced.", reason, exc_info=sys.exception())
    os._exit(1)
