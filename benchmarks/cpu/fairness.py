"""A short request's wait for its first token, when it arrives while a large request is being served."""

import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial

from benchmarks.rounds import Figures, alternate, seconds
from benchmarks.workloads import Workload
from harness.servers import serve

LARGE = {"a 4,000-token prompt": (4000, {"max_tokens": 1}), "n: 128": (32, {"n": 128, "max_tokens": 32})}
PAUSE_SECONDS = 1.0  # between short requests, which so arrive at every stage of the large one


def measure(model: str, rounds: int) -> dict[str, Figures]:
    with redirect_stdout(None), serve(model) as server:  # `serve` prints the server's log
        return alternate({name: partial(_beside, server.url, *case) for name, case in LARGE.items()}, rounds)


def _beside(url: str, prompt_tokens: int, fields: dict[str, int]) -> Figures:
    short = partial(_complete, url, 16, max_tokens=1)
    alone, waits = min(short() for _ in range(3)), []
    with ThreadPoolExecutor(1) as thread:
        large = thread.submit(_complete, url, prompt_tokens, **fields)
        time.sleep(0.1)
        while not large.done():
            waits.append(short())
            time.sleep(PAUSE_SECONDS)
    return {
        "the large request, s": large.result(),
        "a short one alone, s": alone,
        "sent just after the large one, s": waits[0],
        "sent at any time, median, s": statistics.median(waits),
        "sent at any time, worst, s": max(waits),
    }


def _complete(url: str, prompt_tokens: int, **fields: int) -> float:
    body = {"prompt": Workload(1, 1, prompt_tokens, 1).prompt(), "ignore_eos": True, **fields}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    return seconds(lambda: urllib.request.urlopen(request, timeout=600).read())
