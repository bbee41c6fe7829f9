"""Engine replicas that follow a script, behind a stand-in for Serve's handle. The router is the real one."""

import asyncio
import pickle
import zlib
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from ray.serve.request_router import PendingRequest

from sameseed.core.messages import Finish, Logprob, Output
from sameseed.deployments.calls import OutputBatches, Refusal
from sameseed.deployments.client.router import CallerChoosesRouter

SILENCE = "silence"
STEP_SECONDS = 1.0


def whole_reply(request):
    """As with a model, each token depends on the seed and on all tokens before it."""
    reply = list(request.reply)
    while len(reply) < request.max_tokens:
        reply.append(zlib.crc32(repr((request.seed, request.prompt, reply)).encode()))
    return reply


@dataclass
class Replica:
    """Each step sends a token for each request. After `steps` comes `fault`: an error, or SILENCE."""

    fault: object = None
    steps: int = 0
    fingerprint: str = "fp"
    refusal: object = None
    heartbeats: tuple = ()  # sent before the first token
    reachable: bool = True

    async def generate(self, submission):
        if submission.fingerprint not in (None, self.fingerprint):
            yield Refusal("other fingerprint")
            return
        if self.refusal:
            yield Refusal(self.refusal)
            return
        for heartbeat in self.heartbeats:
            await asyncio.sleep(STEP_SECONDS)
            yield heartbeat
        longest = max((each.max_tokens - len(each.reply) for each in submission.requests), default=1)
        for step in range(longest):
            if self.fault and step == self.steps:
                await self.fail()
            await asyncio.sleep(STEP_SECONDS)
            message = OutputBatches(self.fingerprint, [list(outputs_of(submission.requests, step))])
            yield message if step else message.with_ages(STEP_SECONDS, 0)

    async def fail(self):
        if self.fault is SILENCE:
            await asyncio.Event().wait()
        raise self.fault


def outputs_of(requests, step):
    for request in requests:
        if (position := len(request.reply) + step) < request.max_tokens:
            yield Output(
                id=request.id,
                tokens=[whole_reply(request)[position]],
                finish=Finish("length") if position + 1 == request.max_tokens else None,
                cached_tokens=len(request.reply) + 1 if step == 0 else 0,
                prompt_logprobs=[Logprob(-1.0, 1, [])] if step == 0 and request.prompt_logprobs else [],
            )


@dataclass
class Handle:
    """Like Serve's, it waits while there is no replica. `calls` records every call made through it."""

    replicas: list
    calls: list = field(default_factory=list)
    over_grpc: bool = False
    app_name: str = "scripted"

    def options(self, _by_reference=True, **_):
        return Handle(self.replicas, self.calls, over_grpc=not _by_reference)

    def remote(self, attempt):
        self.calls.append(call := Call(self, attempt))
        return call

    def broadcast(self, method, *arguments):
        calls = [getattr(replica, method)(*arguments) for replica in self.replicas]
        return SimpleNamespace(results_async=partial(asyncio.gather, *calls))


class Call:
    def __init__(self, handle, attempt):
        self.submission = pickle.loads(pickle.dumps(attempt))
        self.over_grpc = handle.over_grpc
        self.replica = None  # its index
        self.cancelled = self.read_to_the_end = self._accepted_and_unread = False
        self._messages = self._run(handle, attempt)

    def __anext__(self):
        return anext(self._messages)

    def cancel(self):
        """As with Serve, this misses a call that is accepted but unread. The router's result does not."""
        self.cancelled |= not self._accepted_and_unread

    def _cancel_result(self):
        self.cancelled = True

    async def _run(self, handle, attempt):
        while not handle.replicas:  # noqa: ASYNC110
            await asyncio.sleep(STEP_SECONDS)
        candidates = [
            SimpleNamespace(replica_id=SimpleNamespace(unique_id=str(index)))
            for index in range(len(handle.replicas))
        ]
        pending = PendingRequest([attempt], {}, metadata=None)
        ((chosen,),) = await CallerChoosesRouter.choose_replicas(None, candidates, pending)
        self.replica = int(chosen.replica_id.unique_id)
        replica = handle.replicas[self.replica]
        if not replica.reachable:
            await replica.fail()
        result, self._accepted_and_unread = SimpleNamespace(cancel=self._cancel_result), True
        CallerChoosesRouter.on_request_routed(None, pending, chosen.replica_id, result)
        async for message in replica.generate(self.submission):
            self._accepted_and_unread = False
            yield message
        self.read_to_the_end = True
