"""Continuous batching: requests in, token ids out."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from typing import TypeVar

from sameseed.core.errors import RequestError
from sameseed.core.messages import MAX_TOP_LOGPROBS, EngineStats, Output, Request
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.operands import Watermark
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.rules import Rules, SharedRules
from sameseed.workers.running.runner import Runner
from sameseed.workers.scheduling.scheduler import Scheduler
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.steps import ForwardPlan, SamplerPlan

Plan = TypeVar("Plan", ForwardPlan, SamplerPlan)


class Engine:
    """`prepare` and `prepare_all` may be called from any thread, and the rest from one."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        sizes: Sizes,
        watermark: Watermark | None = None,
        fingerprint: str = "",
    ) -> None:
        self.decoder, self.vocabulary, self.sizes, self.watermark = decoder, vocabulary, sizes, watermark
        self.fingerprint = fingerprint
        self.scheduler = Scheduler(sizes, decoder.cache_bytes.keys())
        self.runner = Runner(decoder, sizes, vocabulary.size, watermark)
        self.announce: Callable[[ForwardPlan | SamplerPlan], None] = lambda _: None  # to the other shards
        self._in_step = False

    @property
    def context_length(self) -> int:
        return self.sizes.context

    @property
    def idle(self) -> bool:
        return self.scheduler.idle

    def prepare(self, request: Request) -> Sequence:
        return self.prepare_all([request])[0]

    def prepare_all(self, requests: list[Request]) -> list[Sequence]:
        """All the set-up that may be slow or fail, for the sequences of one client's request."""
        for request in requests:
            self._check_bounds(request)
        sequences = []
        for _, run in groupby(requests, SharedRules.key):
            alike = list(run)
            shared = SharedRules(alike[0], self.vocabulary, drafting=self.sizes.speculate > 0)
            for request in alike:
                sequences.append(Sequence(request, Rules(request, self.vocabulary, shared), requests[0].id))
        return sequences

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.submit(sequence)

    def cancel(self, request_id: str) -> None:
        self.scheduler.cancel(request_id)

    def step(self) -> list[Output]:
        """With `sizes.overlap`, the outputs are those of the step before, and this one is left running."""
        if self._in_step:  # the prefix cache may now name pages that were never computed
            raise RuntimeError("an earlier step failed half-way, so this engine cannot be trusted")
        self._in_step = True
        scheduler, runner = self.scheduler, self.runner
        runner.forward(self._announced(scheduler.plan_forward()))
        if self.sizes.overlap:
            outputs = scheduler.commit(runner.results())
            runner.sample(self._announced(scheduler.plan_sampler()))
        else:
            runner.sample(self._announced(scheduler.plan_sampler()))
            outputs = scheduler.commit(runner.results())
        self._in_step = False
        return outputs

    def complete(self, requests: list[Request]) -> list[Output]:
        """Run requests to their end on an idle engine, and give each one's whole output."""
        for sequence in [self.prepare(request) for request in requests]:
            self.submit(sequence)
        whole: dict[str, Output] = {}
        while not self.idle:
            for output in self.step():
                if whole.setdefault(output.id, output) is not output:
                    whole[output.id].extend(output)
        return [whole[request.id] for request in requests]

    def stats(self) -> EngineStats:
        slots, pages = self.scheduler.slots, self.scheduler.caches.fullest
        return EngineStats(
            waiting=len(self.scheduler.roster.waiting),
            slots_used=slots.pool.used,
            slots=slots.pool.size,
            pages_used=pages.used,
            pages=pages.size,
            bias_rows_used=slots.bias_rows.used,
            **asdict(self.scheduler.totals),
        )

    def _announced(self, plan: Plan) -> Plan:
        self.announce(plan)
        return plan

    def _check_bounds(self, request: Request) -> None:
        """Kernels do not check their indexes, so this does not rely on the caller having done so."""
        prompt, size, context = request.prompt, self.vocabulary.size, self.sizes.context
        if not prompt or min(prompt) < 0 or max(prompt) >= size:
            raise RequestError(f"the prompt must be one or more ids from 0 to {size - 1}", "prompt")
        length = len(prompt) + max(len(request.reply), request.max_tokens)
        if length > context:
            raise RequestError(
                f"prompt and reply come to {length} tokens, and the context holds {context}", "prompt"
            )
        most = min(MAX_TOP_LOGPROBS, size)
        if not all(0 <= (count or 0) <= most for count in (request.logprobs, request.prompt_logprobs)):
            raise RequestError(f"logprobs can list from 0 to {most} alternatives", "logprobs")
