"""One call to one engine replica, and what a caller knows of the replicas: their load and recent failures."""

import asyncio
import contextvars
import pickle
import random
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from ray.serve.handle import DeploymentHandle

from sameseed.deployments import ray_private
from sameseed.deployments.calls import EngineMessage, Submission
from sameseed.deployments.client.affinity import Affinity

GRPC_PAYLOAD_BYTES = 3 << 20  # Serve's gRPC transport refuses messages over 4 MiB
SUSPECT_SECONDS = 15.0  # how long a lost replica is avoided: longer than Serve takes to remove a frozen one
POLL_SECONDS = 0.5


class ReplicaLost(Exception):
    """The replica died, was drained or went silent."""


class Fleet:
    """The engine replicas, as one caller sees them."""

    def __init__(self, handle: DeploymentHandle[Any], stall_timeout: float) -> None:
        self.stall_timeout = stall_timeout
        self.attempts: set[Attempt] = set()
        self._suspected_until: dict[str, float] = {}
        # gRPC costs less per message and notices a lost node sooner, but only actor calls have no size limit.
        self._by_actor_call = ray_private.over_actor_calls(
            handle.options(method_name="generate", stream=True)
        )
        self._by_grpc = ray_private.over_grpc(self._by_actor_call)

    def call(self, attempt: "Attempt", *, large: bool) -> Any:
        handle = self._by_actor_call if large else self._by_grpc
        # An empty context: in the HTTP request's, all attempts would share one Serve request id.
        return contextvars.Context().run(handle.remote, attempt)

    def suspect(self, replica: str) -> None:
        now = time.monotonic()
        current = {name: until for name, until in self._suspected_until.items() if until > now}
        self._suspected_until = current | {replica: now + SUSPECT_SECONDS}

    def is_suspect(self, replica: str) -> bool:
        return self._suspected_until.get(replica, 0.0) > time.monotonic()

    def load(self) -> Counter[str | None]:
        """How many sequences this caller has on each replica."""
        sequences: Counter[str | None] = Counter()
        for attempt in list(self.attempts):  # a copy, since the router may be on another thread
            sequences[attempt.replica] += attempt.sequences
        return sequences


class Attempt:
    """One try at running a submission on one replica.

    It is itself the call's argument, so that `CallerChoosesRouter` can ask it which replica to use. It
    pickles as its `Submission`, which is all that the replica receives.
    """

    def __init__(
        self,
        fleet: Fleet,
        submission: Submission,
        avoid: frozenset[str] = frozenset(),
        affinity: Affinity | None = None,
    ) -> None:
        self.replica: str | None = None
        self.sequences = len(submission.requests)
        self.alternatives = 0  # other replicas that are neither suspect nor to be avoided
        self._fleet = fleet
        self._avoid = avoid
        self._affinity = affinity
        self._tries: Counter[str] = Counter()
        self._chosen_at = 0.0
        self._call: Any = None
        # Pickle stores a shared object once, so n choices cost one prompt, bias list and grammar.
        self._payload = pickle.dumps(submission, pickle.HIGHEST_PROTOCOL)
        logprobs = any(each.logprobs or each.prompt_logprobs is not None for each in submission.requests)
        fleet.attempts.add(self)
        self._stream = fleet.call(self, large=logprobs or len(self._payload) > GRPC_PAYLOAD_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._payload,)

    @property
    def accepted(self) -> bool:
        """Whether the requests reached a replica, and so could be what made it fail."""
        return self._call is not None

    def choose(self, replicas: list[str]) -> str:
        """Pick a good replica: one that has the prompt's pages, or else the least loaded.

        Serve calls this again if it cannot reach the one picked.
        """
        self.replica = None
        load = self._fleet.load()
        drawbacks = {name: (name in self._avoid, self._fleet.is_suspect(name)) for name in replicas}
        objections = {name: (drawbacks[name], self._tries[name]) for name in replicas}
        fewest = min(objections.values())
        eligible = {name: load[name] for name in replicas if objections[name] == fewest}
        favourites = self._affinity.favourites(eligible) if self._affinity else set()
        chosen = min(eligible, key=lambda name: (name not in favourites, load[name], random.random()))
        self.alternatives = sum(name != chosen and not any(drawbacks[name]) for name in replicas)
        self._tries[chosen] += 1
        self._chosen_at = time.monotonic()
        self.replica = chosen
        return chosen

    def on_accepted(self, call: Any) -> None:
        self._call = call

    async def first_message(self) -> EngineMessage:
        """Wait without limit while there is no replica, but only `stall_timeout` once one is chosen."""
        message = asyncio.ensure_future(self._read())
        try:
            while not (await asyncio.wait([message], timeout=POLL_SECONDS))[0]:
                if self.replica and time.monotonic() - self._chosen_at > self._fleet.stall_timeout:
                    raise self._lost("went silent")
            return message.result()
        finally:
            message.cancel()

    async def next_message(self) -> EngineMessage:
        try:
            async with asyncio.timeout(self._fleet.stall_timeout):
                return await self._read()
        except TimeoutError:
            raise self._lost("went silent") from None

    async def finish(self) -> None:
        """Read the end of the stream after its last message, or Serve would count the call as cancelled."""
        with suppress(Exception):
            async with asyncio.timeout(POLL_SECONDS):
                await anext(self._stream)

    def close(self) -> None:
        """Cancel the call. The stream's own `cancel` misses one that is accepted but not yet read."""
        self._fleet.attempts.discard(self)
        for call in filter(None, (self._stream, self._call)):
            with suppress(Exception):
                call.cancel()

    async def _read(self) -> EngineMessage:
        try:
            message: EngineMessage = await anext(self._stream)
        except asyncio.CancelledError:
            # Unless our own task is being cancelled, this too is how Serve reports a dead replica.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._lost("cancelled the call") from None
        except Exception as error:  # a dead replica shows as any of many Ray, gRPC and built-in errors
            raise self._lost(f"failed with {type(error).__name__}") from error
        return message

    def _lost(self, how: str) -> ReplicaLost:
        if self.replica is not None:
            self._fleet.suspect(self.replica)
        return ReplicaLost(f"replica {self.replica} {how}")
