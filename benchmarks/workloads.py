"""The standard workloads. Prompts are fresh random ids, so that the prefix cache never hits."""

import random
from dataclasses import dataclass, field
from typing import Any

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2}
BANNED = range(19_000, 49_000)


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: int
    reply_tokens: int
    sampling: dict[str, Any] = field(default_factory=GREEDY.copy)
    bans: bool = False

    def prompt(self) -> list[int]:
        return [random.randrange(1_000, BANNED.start) for _ in range(self.prompt_tokens)]


WORKLOADS = {
    "single": Workload(1, 3, 128, 128),
    "batch": Workload(16, 16, 128, 128, SAMPLED),
    "controls": Workload(16, 16, 128, 128, SAMPLED | PENALTIES, bans=True),
    "prefill": Workload(1, 3, 1024, 1),
    "long": Workload(4, 4, 1792, 192, SAMPLED),
    "first-token": Workload(1, 15, 8, 1),
    "first-token-bans": Workload(1, 15, 8, 1, bans=True),
}
