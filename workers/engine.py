"""Continuous batching: requests in, token ids out."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from http import HTTPStatus
from itertools import groupby
from typing import TypeVar

import torch

from sameseed.core.checkpoint.adapter import Adapter
from sameseed.core.errors import RequestError, SetupError
from sameseed.core.messages import MAX_TOP_LOGPROBS, EngineStats, Output, Request
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.operands import Watermark
from sameseed.workers import machine
from sameseed.workers.model.adapters import check_fits
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.reloading import Reload
from sameseed.workers.rules import Rules, SharedRules
from sameseed.workers.running.runner import Runner
from sameseed.workers.scheduling.scheduler import Scheduler
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.steps import ForwardPlan, SamplerPlan

Plan = TypeVar("Plan", ForwardPlan, SamplerPlan, Reload)


class Engine:
    """Any thread may prepare requests, and add or remove adapters. The rest is for one thread."""

    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        sizes: Sizes,
        watermark: Watermark | None = None,
        fingerprint: str = "",
    ) -> None:
        self.vocabulary, self.sizes, self.watermark = vocabulary, sizes, watermark
        self.fingerprint = fingerprint
        self.scheduler = Scheduler(sizes, decoder.cache_bytes.keys())
        self.runner = Runner(decoder, sizes, vocabulary.size, watermark)
        self.followers: list[Callable[[ForwardPlan | SamplerPlan | Reload], None]] = []  # get each plan too
        self._adapters: dict[str, Adapter] = {}  # by digest
        self._broken = False

    @property
    def decoder(self) -> Decoder:
        return self.runner.decoder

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
                rules = Rules(request, self.vocabulary, shared)
                sequences.append(Sequence(request, rules, requests[0].id, self._adapter_of(request)))
        return sequences

    def add_adapter(self, adapter: Adapter) -> None:
        if not self.sizes.adapters:
            raise SetupError("this GPU has no memory set aside for adapters: set max_adapters")
        check_fits(adapter, self.decoder, self.sizes.adapter_rank)
        self._adapters[adapter.digest] = adapter

    def remove_adapter(self, digest: str) -> None:
        """Sequences that are already prepared keep it."""
        self._adapters.pop(digest, None)

    def clear_cache(self) -> None:
        self.scheduler.clear_cache()

    def reload(self, reload: Reload, fingerprint: str) -> None:
        """Take other weights. The engine must be idle, so that no reply comes from two versions."""
        if not self.idle:
            raise RuntimeError("an engine cannot take new weights while it has requests")
        with self._all_or_broken():
            self.runner.reload(self._announced(reload))
            totals = self.scheduler.totals
            self.scheduler = Scheduler(self.sizes, self.decoder.cache_bytes.keys())
            self.scheduler.totals, self.fingerprint = totals, fingerprint

    def close(self) -> None:
        """Free the weights, the cache and the adapters, even if a traceback still refers to the engine."""
        del self.runner
        self._adapters.clear()
        gc.collect()  # a runner and its CUDA graphs refer to each other
        torch.cuda.empty_cache()
        machine.return_freed_memory()

    def submit(self, sequence: Sequence) -> None:
        self.scheduler.submit(sequence)

    def cancel(self, request_id: str) -> None:
        self.scheduler.cancel(request_id)

    def step(self) -> list[Output]:
        """With `sizes.overlap`, the outputs are those of the step before, and this one is left running."""
        scheduler, runner = self.scheduler, self.runner
        with self._all_or_broken():
            runner.forward(self._announced(scheduler.plan_forward()))
            if self.sizes.overlap:
                outputs = scheduler.commit(runner.results())
                runner.sample(self._announced(scheduler.plan_sampler()))
            else:
                runner.sample(self._announced(scheduler.plan_sampler()))
                outputs = scheduler.commit(runner.results())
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

    def _adapter_of(self, request: Request) -> Adapter | None:
        if request.adapter is None:
            return None
        if adapter := self._adapters.get(request.adapter):
            return adapter
        raise RequestError("The model's adapter is not loaded.", "model", HTTPStatus.NOT_FOUND)

    @contextmanager
    def _all_or_broken(self) -> Iterator[None]:
        """After a failure the prefix cache may name pages that were never computed, or the weights mix."""
        if self._broken:
            raise RuntimeError("an earlier step failed half-way, so this engine cannot be trusted")
        self._broken = True
        yield
        self._broken = False

    def _announced(self, plan: Plan) -> Plan:
        for send in self.followers:
            send(plan)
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
