"""Which sequences run and which wait. Slots are shared among groups: the sequences of one client request."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable

from sameseed.workers.scheduling.sequence import Sequence


class Roster:
    def __init__(self) -> None:
        self.running: dict[str, Sequence] = {}  # by id, oldest first
        self.waiting: dict[str, Sequence] = {}
        self._queues = OrderedDict[str, deque[Sequence]]()  # by group, in the order of their turns
        self._slots_held: Counter[str] = Counter()

    def enqueue(self, sequence: Sequence, first: bool = False) -> None:
        self.waiting[sequence.request.id] = sequence
        queue = self._queues.setdefault(sequence.group, deque())
        queue.insert(0 if first else len(queue), sequence)
        if first and sequence.group not in self._slots_held:
            self._queues.move_to_end(sequence.group, last=False)

    def dequeue(self, sequence: Sequence) -> None:
        del self.waiting[sequence.request.id]
        self._queues[sequence.group].remove(sequence)
        if not self._queues[sequence.group]:
            del self._queues[sequence.group]

    def start(self, sequence: Sequence) -> None:
        self.dequeue(sequence)
        self.running[sequence.request.id] = sequence
        self._slots_held[sequence.group] += 1
        if sequence.group in self._queues:  # the group has had its turn
            self._queues.move_to_end(sequence.group)

    def stop(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self._slots_held[sequence.group] -= 1
        if not self._slots_held[sequence.group]:
            del self._slots_held[sequence.group]

    def next_to_start(self) -> Sequence:
        """The first in line of the first group among those with the fewest slots."""
        without_slot = next((group for group in self._queues if group not in self._slots_held), None)
        return self._queues[without_slot or min(self._queues, key=self._slots_held.__getitem__)][0]

    def shortest_without_a_slot(self, may_start: Callable[[Sequence], bool]) -> Sequence | None:
        firsts = (queue[0] for group, queue in self._queues.items() if group not in self._slots_held)
        return min(filter(may_start, firsts), key=lambda sequence: len(sequence.tokens), default=None)

    def next_to_preempt(self) -> Sequence:
        """The youngest of a group with the most slots. That is never the oldest, unless it is alone."""
        return max(reversed(self.running.values()), key=lambda sequence: self._slots_held[sequence.group])

    def may_preempt_for(self, sequence: Sequence) -> bool:
        """Whether its group has no slot while another has several."""
        return sequence.group not in self._slots_held and len(self.running) > len(self._slots_held)
