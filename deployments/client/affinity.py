"""Routing by prefix: which replicas probably hold a prompt's KV pages.

A caller remembers where it sent each prompt, and sends one that extends it to the same replica. Whole prompts
are matched, so conversations that share only a system prompt are not drawn to one replica.

Callers share no state. Where there are several, each turn of a conversation may reach a different one. So
one that is new to a caller goes to the replica that a hash of its opening picks, as at every other caller.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

from sameseed.core.messages import Request
from sameseed.core.settings import Settings
from sameseed.deployments.calls import slots_of

MAX_REMEMBERED = 1 << 15
SHORTEST_PROMPT = 16  # a KV page: a shorter prompt leaves nothing in the cache
UNSTABLE_TOKENS = 4  # the next turn may lack a prompt's last tokens, such as a template's `<think>`
OPENING_TOKENS = 64  # the opening of a prompt that is not a chat, and so has no messages

# A replica is much busier if it has over BUSY_FACTOR times the idlest one's sequences, plus BUSY_MARGIN.
BUSY_FACTOR, BUSY_MARGIN = 1.25, 4


class SentPrompts:
    """One caller's memory of its recent prompts, by hash, and of the replicas that each was sent to."""

    def __init__(self, settings: Settings) -> None:
        self.slots = slots_of(settings)
        self.has_peers = (settings.max_ingress_replicas or settings.ingress_replicas) > 1
        self._replicas: OrderedDict[int, frozenset[str]] = OrderedDict()  # least recently sent first

    def replicas(self, name: int) -> frozenset[str]:
        return self._replicas.get(name, frozenset())

    def add(self, name: int, replica: str) -> None:
        self._replicas[name] = self.replicas(name) | {replica}
        self._replicas.move_to_end(name)
        if len(self._replicas) > MAX_REMEMBERED:
            self._replicas.popitem(last=False)


class Affinity:
    """One request's preference among replicas. It hashes nothing unless there is a choice."""

    def __init__(self, sent: SentPrompts, request: Request, chat_opening: bytes | None) -> None:
        self._sent, self._request, self._chat_opening = sent, request, chat_opening
        self._names_to_remember: list[int] = []

    def favourites(self, loads: Mapping[str, int]) -> set[str]:
        """Of the replicas in `loads`, those that are worth choosing over the idlest."""
        if len(loads) < 2 or len(self._request.prompt) < SHORTEST_PROMPT:
            return set()
        self._names_to_remember = list(self._prompt_names)
        holders = set(self._sent.replicas(self._prompt_names[0]) & loads.keys())
        if self._sent.has_peers:
            opening = int.from_bytes(self._opening[:8])
            self._names_to_remember.append(opening)
            # If other prompts had this opening, it is a shared preamble, and the load decides.
            if not holders and not self._sent.replicas(opening) & loads.keys():
                holders = {max(loads, key=self._rendezvous_weight)}
        idlest = min(loads.values())
        return {name for name in holders if not self._is_much_busier(loads[name], idlest)}

    def admitted_on(self, replica: str) -> None:
        for name in self._names_to_remember:
            self._sent.add(name, replica)

    def _is_much_busier(self, load: int, idlest: int) -> bool:
        would_queue_needlessly = load >= self._sent.slots > idlest
        return would_queue_needlessly or load > BUSY_FACTOR * idlest + BUSY_MARGIN

    @cached_property
    def _prompt_names(self) -> tuple[int, int]:
        """The hashes of the longest remembered prompt that this one extends (else its own), and its own."""
        prompt, salt = self._request.prompt[:-UNSTABLE_TOKENS], hash(self._namespace)
        prefixes = list(accumulate(prompt, lambda name, token: hash((name, token)), initial=salt))
        return next(filter(self._sent.replicas, reversed(prefixes)), prefixes[-1]), prefixes[-1]

    @cached_property
    def _opening(self) -> bytes:
        """A digest that is the same in every turn of a conversation, and in every process."""
        opening = self._chat_opening or self._request.prompt[:OPENING_TOKENS]
        return hashlib.sha256(ascii((*self._namespace, opening)).encode()).digest()

    @property
    def _namespace(self) -> tuple[str | None, ...]:
        """Only requests that agree in this share pages."""
        salt, adapter = self._request.cache_salt, self._request.adapter
        return (salt, adapter) if adapter else (salt,)

    def _rendezvous_weight(self, replica: str) -> bytes:
        """The heaviest replica wins, so adding or losing one moves only that one's conversations."""
        return hashlib.sha256(self._opening + replica.encode()).digest()
