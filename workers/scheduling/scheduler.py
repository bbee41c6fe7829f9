"""Decides who computes which tokens in a step, and what becomes of the results.

There are no prefill and decode phases. A sequence has tokens known and tokens computed, and each step
closes those gaps, oldest sequence first, within a budget of tokens and of sampler rows.
"""

from collections import OrderedDict
from dataclasses import dataclass

from sameseed.core.errors import RequestError
from sameseed.core.messages import Output
from sameseed.workers.scheduling.outcomes import Results, advance, failed, finished
from sameseed.workers.scheduling.pages import Pages
from sameseed.workers.scheduling.restrictions import Restrictions
from sameseed.workers.scheduling.sequence import Sequence, Work
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.scheduling.slots import Slots


@dataclass
class Totals:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: int = 0
    preemptions: int = 0


class Plan:
    def __init__(self, sizes: Sizes) -> None:
        self.works: list[Work] = []
        self.tokens_left, self.rows_left = sizes.step_tokens, sizes.rows

    @property
    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.rows_left > 0


class Scheduler:
    def __init__(self, sizes: Sizes, slots: Slots, pages: Pages) -> None:
        self.sizes, self.slots, self.pages = sizes, slots, pages
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.totals = Totals()
        self._restrictions = Restrictions()
        self._running: dict[str, Sequence] = {}  # oldest first
        self._unsent: dict[str, Output] = {}  # of sequences that ended without a step

    @property
    def idle(self) -> bool:
        return not (self._running or self.waiting or self._unsent)

    def submit(self, sequence: Sequence) -> None:
        request_id = sequence.request.id
        if request_id in self.waiting or request_id in self._running or request_id in self._unsent:
            raise ValueError(f"the request id {request_id!r} is in use")
        if sequence.goal:
            self.waiting[request_id] = sequence
        else:
            self._unsent[request_id] = finished(sequence)

    def cancel(self, request_id: str) -> None:
        self._unsent.pop(request_id, None)
        if sequence := self._running.get(request_id):
            self._evict(sequence)
        if sequence := sequence or self.waiting.pop(request_id, None):
            self._restrictions.forget(sequence)

    def schedule(self) -> Plan:
        plan = Plan(self.sizes)
        for request_id, sequence in list(self._running.items()):
            if plan.has_room and request_id in self._running and self._make_room(sequence):
                self._add(plan, sequence)
        while plan.has_room and self.waiting and self._admit(next(iter(self.waiting.values()))):
            self._add(plan, self.waiting.popitem(last=False)[1])
        if not plan.works:
            self._restrictions.wait()
        if self.sizes.speculate:
            self._add_drafts(plan)
        return plan

    def commit(self, plan: Plan, results: Results) -> list[Output]:
        outputs, self._unsent = list(self._unsent.values()), {}
        row = 0
        for work in plan.works:
            if output := advance(work, results, row):
                outputs.append(output)
                self.totals.reply_tokens += len(output.tokens)
                if output.last:
                    self._evict(work.sequence)
            row += work.rows
        self.totals.steps += 1
        return outputs

    def _admit(self, sequence: Sequence) -> bool:
        # A page is kept back for each running sequence, so that the newcomer is not preempted at once.
        if not self.slots.pool.free or not self.pages.admit(sequence, reserve=len(self._running)):
            return False
        self.slots.admit(sequence)
        self._running[sequence.request.id] = sequence
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.totals.cached_tokens += sequence.computed
            self.totals.prompt_tokens += len(sequence.tokens)
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest sequences until this one has its pages, or is itself preempted."""
        while not self.pages.grow(sequence, sequence.goal):
            youngest = next(reversed(self._running.values()))
            self._evict(youngest)
            self.waiting[youngest.request.id] = youngest
            self.waiting.move_to_end(youngest.request.id, last=False)
            self.totals.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _evict(self, sequence: Sequence) -> None:
        del self._running[sequence.request.id]
        self.slots.release(sequence)
        self.pages.release(sequence)

    def _add(self, plan: Plan, sequence: Sequence) -> None:
        start, unscored = sequence.computed, sequence.unscored
        end = min(sequence.goal, start + plan.tokens_left)
        if len(unscored) >= plan.rows_left:  # the rows bound how many logits exist at once
            end = min(end, unscored.start + plan.rows_left)
        work = Work(sequence, range(start, end), range(unscored.start, min(unscored.stop, end)))
        if end == len(sequence.tokens):
            try:
                restrictions = self._restrictions.next(sequence)
            except RequestError as error:
                self._unsent[sequence.request.id] = failed(sequence, error)
                self._evict(sequence)
                return
            if restrictions is None:
                return
            work.restrictions = restrictions
        self.pages.publish(sequence, end)
        plan.works.append(work)
        plan.tokens_left -= work.tokens
        plan.rows_left -= work.rows

    def _add_drafts(self, plan: Plan) -> None:
        """Drafts ride along only while the step is bound by reading the weights, and preempt nobody."""
        planned = self.sizes.step_tokens - plan.tokens_left
        spare = min(self.sizes.cheap_tokens - planned, plan.tokens_left, plan.rows_left)
        for work in plan.works:
            sequence = work.sequence
            if spare <= 0 or sequence.slow or not work.restrictions:
                continue
            drafts = sequence.drafter.propose(sequence.tokens, min(spare, self.sizes.speculate))
            if not drafts:
                continue
            restrictions = sequence.rules.restrictions(drafts)
            del drafts[len(restrictions) - 1 :]
            if self.pages.grow(sequence, len(sequence.tokens) + len(drafts)):
                work.drafts, work.restrictions = drafts, restrictions
                spare -= len(drafts)
