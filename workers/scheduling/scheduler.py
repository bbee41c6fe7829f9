"""Decides who computes which tokens in a step, and what becomes of the results.

There are no prefill and decode phases. A sequence has tokens known and tokens computed, and each step
closes those gaps within a budget of tokens and of sampler rows: running replies first, then prompts.

A step passes through `plan_forward`, `plan_sampler` and `commit`. The next step's `plan_forward` may come
before that `commit`, and then assumes that each sequence goes on. If one stops instead, its work in both
steps is dropped. That loses nothing: a preempted sequence samples the same token again.
"""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

from sameseed.core.errors import RequestError
from sameseed.core.messages import Output
from sameseed.workers.scheduling.caches import Caches
from sameseed.workers.scheduling.outcomes import advance, failed, finished
from sameseed.workers.scheduling.restrictions import Restrictions, compute_restrictions
from sameseed.workers.scheduling.roster import Roster
from sameseed.workers.scheduling.sequence import Sequence
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.scheduling.slots import Slots
from sameseed.workers.scheduling.work import Work
from sameseed.workers.steps import ForwardPlan, Results, SamplerPlan, SlotSetup

OLDEST_PROMPT_SHARE = 0.25  # of a step, while shorter prompts compete for it


@dataclass
class Totals:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: int = 0
    preemptions: int = 0


class _Budget:
    def __init__(self, sizes: Sizes) -> None:
        self.tokens_left, self.rows_left = sizes.step_tokens, sizes.rows

    @property
    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.rows_left > 0


class Scheduler:
    def __init__(self, sizes: Sizes, cache_kinds: Collection[int | None]) -> None:
        self.sizes, self.slots, self.caches = (
            sizes,
            Slots(sizes.slots, sizes.adapters),
            Caches(sizes, cache_kinds),
        )
        self._cache_kinds = cache_kinds
        self.roster, self.totals = Roster(), Totals()
        self._restrictions = Restrictions()
        self._unsent: dict[str, Output] = {}  # of sequences that ended without a step
        self._in_forward: dict[Sequence, Work] = {}  # from `plan_forward` to `plan_sampler`
        self._in_sampler: dict[Sequence, Work] = {}  # from then to `commit`

    @property
    def idle(self) -> bool:
        return not (self.roster.running or self.roster.waiting or self._unsent)

    def submit(self, sequence: Sequence) -> None:
        request_id = sequence.request.id
        if (
            request_id in self.roster.waiting
            or request_id in self.roster.running
            or request_id in self._unsent
        ):
            raise ValueError(f"the request id {request_id!r} is in use")
        if sequence.goal:
            self.roster.enqueue(sequence)
        else:
            self._unsent[request_id] = finished(sequence)

    def cancel(self, request_id: str) -> None:
        self._unsent.pop(request_id, None)
        if sequence := self.roster.running.get(request_id):
            self._evict(sequence)
        elif sequence := self.roster.waiting.get(request_id):
            self.roster.dequeue(sequence)
        if sequence:
            self._restrictions.forget(sequence)

    def clear_cache(self) -> None:
        """Forget all pages and states. Running sequences compute theirs again."""
        while self.roster.running:
            self._preempt()
        self.caches = Caches(self.sizes, self._cache_kinds)

    def plan_forward(self) -> ForwardPlan:
        self.caches.settle(self.roster.running.values())
        # All preemption comes first: once work is planned, others rely on the pages that it will compute.
        self._make_room()
        setups, budget, prompts = self._admit_waiting(), _Budget(self.sizes), []
        for sequence in list(self.roster.running.values()):
            if sequence.backlog > 1:
                prompts.append(sequence)
            elif budget.has_room:
                self._add(sequence, budget)
        if prompts:
            self._add_prompts(prompts, budget)
        if not (self._in_forward or self._in_sampler):
            self._restrictions.wait()
        if self.sizes.speculate:
            self._add_drafts(budget)
        self.totals.steps += 1

        works, tokens = self._in_forward.values(), 0
        for work in works:
            work.first_token = tokens
            tokens += work.tokens
        chunks = [work.chunk(self.caches.places(work.sequence)) for work in works]
        return ForwardPlan(chunks, setups, any(work.rows for work in works))

    def plan_sampler(self) -> SamplerPlan:
        """Needs the step before to be committed, since a grammar's mask depends on the latest token."""
        self._in_sampler, self._in_forward = self._in_forward, {}
        plan = SamplerPlan([], [])
        for sequence, work in list(self._in_sampler.items()):
            try:
                if work.samples and not work.restrictions:
                    work.restrictions = compute_restrictions(sequence)
            except RequestError as error:
                self._fail(sequence, error)
            else:
                work.add_to(plan)
        return plan

    def commit(self, results: Results) -> list[Output]:
        outputs, self._unsent = list(self._unsent.values()), {}
        works, self._in_sampler = self._in_sampler, {}
        for sequence, work in works.items():
            if output := advance(work, results):
                outputs.append(output)
                self.totals.reply_tokens += len(output.tokens)
                if output.last:
                    self._evict(sequence)
        return outputs

    def _make_room(self) -> None:
        """Preempt until every running reply has its next page, and the oldest sequence can advance."""
        running = self.roster.running
        for sequence in [sequence for sequence in running.values() if sequence.backlog == 1]:
            while sequence.request.id in running and not self.caches.grow(sequence, sequence.goal):
                self._preempt()
        oldest = next(iter(running.values()), None)
        while oldest and oldest.backlog > 1 and self.caches.reach(oldest) == oldest.computed:
            self._preempt()
            oldest = next(iter(running.values()), None)

    def _admit_waiting(self) -> list[SlotSetup]:
        setups: list[SlotSetup] = []
        while self.roster.waiting and (sequence := self._next_that_fits()):
            self.roster.start(sequence)
            self.caches.admit(sequence)
            sequence.started_at = sequence.started_at or time.monotonic()
            self._reuse_cached(sequence)
            self.totals.prompt_tokens += 0 if sequence.preempted else len(sequence.tokens)
            setups.append(self.slots.admit(sequence))
        return setups

    def _next_that_fits(self) -> Sequence | None:
        """The first in line, or the shortest if that one lacks pages or an adapter's row.

        Passes are counted, so that none starves.
        """
        first = self.roster.next_to_start()
        if self.slots.has_adapter_row(first) and self._preempt_until_it_fits(first):
            return first
        if self.slots.pool.free and first.times_passed < self.sizes.slots:
            shortest = self.roster.shortest_without_a_slot(self.slots.has_adapter_row)
            if shortest and self._preempt_until_it_fits(shortest):
                first.times_passed += 1
                return shortest
        return None

    def _preempt_until_it_fits(self, sequence: Sequence) -> bool:
        while not (self.slots.pool.free and self.caches.has_room(sequence)):
            if not self.roster.may_preempt_for(sequence):
                return False
            self._preempt()
        return True

    def _reuse_cached(self, sequence: Sequence) -> None:
        saved = self.caches.reuse_cached(sequence)
        if not sequence.preempted:
            sequence.cached_tokens += saved
            self.totals.cached_tokens += saved

    def _preempt(self) -> None:
        sequence = self.roster.next_to_preempt()
        self._evict(sequence)
        self.roster.enqueue(sequence, first=True)
        sequence.preempted = True
        self.totals.preemptions += 1

    def _fail(self, sequence: Sequence, error: RequestError) -> None:
        self._unsent[sequence.request.id] = failed(sequence, error)
        self._evict(sequence)

    def _evict(self, sequence: Sequence) -> None:
        # The device runs steps in order, so the slot and pages can be given away while it still uses them.
        self.roster.stop(sequence)
        self._in_forward.pop(sequence, None)
        self._in_sampler.pop(sequence, None)
        self.slots.release(sequence)
        self.caches.release(sequence)
        sequence.computed, sequence.sampled_row = 0, None

    def _add_prompts(self, prompts: list[Sequence], budget: _Budget) -> None:
        """The oldest goes first, so that none starves. The others follow, shortest first."""
        for sequence in prompts:
            self._reuse_cached(sequence)
        oldest, others = prompts[0], sorted(prompts[1:], key=lambda sequence: sequence.backlog)
        all_fit = sum(sequence.backlog for sequence in prompts) <= budget.tokens_left
        must_share = not all_fit and any(other.backlog < oldest.backlog for other in others)
        for sequence in (oldest, *others):
            if budget.has_room:
                self._reuse_cached(sequence)  # again, for the pages that this very step computes
                self._add(sequence, budget, OLDEST_PROMPT_SHARE if must_share and sequence is oldest else 1)

    def _add(self, sequence: Sequence, budget: _Budget, share: float = 1) -> None:
        start, unscored, awaits_token = sequence.computed, sequence.unscored, sequence.sampled_row is not None
        tokens, rows = math.ceil(share * budget.tokens_left), math.ceil(share * budget.rows_left)
        end = min(sequence.goal, start + tokens, self.caches.reach(sequence))
        if len(unscored) >= rows:  # the rows bound how many logits exist at once
            end = min(end, unscored.start + rows)
        if start == end or (awaits_token and sequence.slow):  # a slow mask would hold up everyone's sampler
            return
        scored = range(unscored.start, min(unscored.stop, end))
        work = Work(sequence, range(start, end), scored, samples=end == sequence.length)
        if work.samples and not awaits_token:
            try:
                work.restrictions = self._restrictions.next(sequence)
            except RequestError as error:
                self._fail(sequence, error)
            if not work.restrictions:
                return
        self.caches.plan(sequence, end)
        self._in_forward[sequence], sequence.computed = work, end
        budget.tokens_left -= work.tokens
        budget.rows_left -= work.rows

    def _add_drafts(self, budget: _Budget) -> None:
        """Drafts are added only while a step is so small that more tokens cost little, and preempt nobody."""
        planned = self.sizes.step_tokens - budget.tokens_left
        spare = min(self.sizes.cheap_tokens - planned, budget.tokens_left, budget.rows_left)
        spare = min(spare, self.caches.room_for_drafts)
        for sequence, work in self._in_forward.items():
            if spare <= 0 or sequence.slow or not work.restrictions:
                continue
            drafts = sequence.drafter.propose(sequence.tokens, min(spare, self.sizes.speculate))
            if not drafts:
                continue
            restrictions = sequence.rules.restrictions(drafts)
            del drafts[len(restrictions) - 1 :]
            if self.caches.plan_drafts(sequence, len(drafts)):
                work.drafts, work.restrictions = drafts, restrictions
                spare -= len(drafts)
