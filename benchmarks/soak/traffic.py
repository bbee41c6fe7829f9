"""Clients that send mixed requests, bad ones and abandoned ones, and judge every reply."""

import math
import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from harness.clients import Call, Faults
from harness.servers import Server

Body = dict[str, Any]

CLIENTS = 8
PAUSE_SECONDS = 0.2  # between a client's requests, which leaves replacements the CPU to start
CUT, TURNED_AWAY = "cut with its ingress or proxy", "turned away by a server that was down"
CONTROLS: list[Body] = [
    {"temperature": 0},
    {"top_p": 0.9, "top_k": 50},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"n": 3},
    {"logprobs": 2, "echo": True},
    {"stop": ["e"], "min_tokens": 10},
    {"bad_words": ["the", "a"]},
    {"watermarking": False},
    {"structured_outputs": {"regex": "[a-z ]{40,80}"}},
    {"logit_bias": dict.fromkeys(map(str, range(100, 300)), -100)},
]
MISTAKES: list[Body] = [
    {"temperature": -1},
    {"logit_bias": dict.fromkeys(map(str, range(300)), 1) | {"cat": 1}},
    {"prompt": [5] * 1000},
    {"structured_outputs": {"regex": "[a-z]+"}, "completion_token_ids": [3]},
]


def random_body(rng: random.Random) -> Body:
    prompt = [7] * rng.choice([1, 64]) + [rng.randrange(3, 256) for _ in range(rng.randrange(1, 60))]
    body = {"prompt": prompt, "seed": rng.randrange(1 << 32), "max_tokens": rng.randrange(20, 120)}
    for control in rng.sample(CONTROLS, 2):
        body |= control
    return body


class Traffic:
    def __init__(self, server: Server, faults: Faults) -> None:
        self.outcomes = Counter[str]()
        self.reply_times: list[float] = []
        self.salt = faults.salt("slow")  # or replies would end before a fault could cut them
        self._server = server
        self._lock = threading.Lock()
        self._excused = {CUT: (0.0, 0.0), TURNED_AWAY: (0.0, 0.0)}  # for requests begun in this span
        bodies = [random_body(random.Random(seed)) for seed in range(100)]
        self._cases = [(body, Call(server, **body).choices()) for body in bodies]

    @contextmanager
    def running(self, longest_seconds: float) -> Iterator[None]:
        over, deadline = threading.Event(), time.monotonic() + longest_seconds

        def client(rng: random.Random) -> None:
            while not over.wait(PAUSE_SECONDS) and time.monotonic() < deadline:
                self._count(rng)

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(client, random.Random(seed)) for seed in range(CLIENTS)]
            try:
                yield
            finally:
                over.set()
        for each in clients:
            each.result()

    @contextmanager
    def excusing(self, outcome: str, since: float = 0.0) -> Iterator[None]:
        """Allow this outcome for requests that begin before the block ends. For others it is a loss."""
        self._excused[outcome] = since, math.inf
        yield
        self._excused[outcome] = since, time.monotonic()

    def _count(self, rng: random.Random) -> None:
        began = time.monotonic()
        try:
            outcome = self._one_request(rng)
        except ConnectionRefusedError:
            outcome = TURNED_AWAY
        except ConnectionError:
            outcome = CUT
        since, until = self._excused.get(outcome, (0.0, math.inf))
        if not since <= began <= until:
            outcome = f"lost: {outcome}"
        with self._lock:
            self.outcomes[outcome] += 1
            if outcome == "right":
                self.reply_times.append(time.monotonic())

    def _one_request(self, rng: random.Random) -> str:
        (body, expected), roll = rng.choice(self._cases), rng.random()
        body = body | {"stream": rng.random() < 0.7, "cache_salt": self.salt}
        if roll < 0.1:
            call = Call(self._server, **rng.choice(MISTAKES)).wait()
            return {400: "refused rightly", 200: "wrong"}.get(call.status) or _failure(call)
        if roll < 0.25:  # each with a bias list of its own, to fill the caches
            bias = {str(token): rng.random() for token in range(100)}
            call = Call(self._server, **body | {"logit_bias": bias})
            time.sleep(rng.random() / 4)
            call.leave()
            return "abandoned"
        call = Call(self._server, **body).wait()
        if call.status != 200 or not call.events or call.error:
            return _failure(call)
        return "right" if call.choices() == expected else CUT if _is_start_of(call, expected) else "wrong"


def _failure(call: Call) -> str:
    error = call.error if call.events else None
    if call.status == 404 or (call.status == 503 and error and error["code"] == "stopping"):
        return TURNED_AWAY  # the 404 is from a new proxy that has no route yet
    return f"lost: {call.status} {error['code']}" if error else CUT


def _is_start_of(call: Call, expected: list[Body]) -> bool:
    """Whether a stream ended early, and was right as far as it went."""
    choices = call.choices()
    unfinished = len(choices) < len(expected) or any(choice["finish"] is None for choice in choices)
    return unfinished and all(
        any(whole["ids"][: len(choice["ids"])] == choice["ids"] for whole in expected) for choice in choices
    )
