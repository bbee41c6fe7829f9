"""Mixed requests, disconnects and bad input, with a kill every minute: `python -m benchmarks.soak`.

It fails on a wrong or lost reply, on a slot or page still held at the end, and on memory that grows.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.rounds import Figures, show
from harness.checkpoints import tiny_checkpoint
from harness.clients import Call, Faults
from harness.servers import Server, free_port, serve, wait_for

Body = dict[str, Any]

CLIENTS = 12
KILL_SECONDS = 60
GROWTH_ALLOWED = 1.05
USAGE_GAUGES = ("num_requests_running", "num_requests_waiting", "pages_used", "bias_rows_used")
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


class Soak:
    def __init__(self, server: Server, faults: Faults) -> None:
        self.server = server
        self.salt = faults.salt("slow")  # slows the engine, or replies would end before a kill could cut them
        bodies = [random_body(random.Random(seed)) for seed in range(100)]
        self.cases = [(body, Call(server, **body).choices()) for body in bodies]

    def client(self, seed: int, deadline: float) -> Counter[str]:
        rng, outcomes = random.Random(seed), Counter[str]()
        while time.monotonic() < deadline:
            outcomes[self.one_request(rng)] += 1
        return outcomes

    def one_request(self, rng: random.Random) -> str:
        (body, expected), roll = rng.choice(self.cases), rng.random()
        body = body | {"stream": rng.random() < 0.7, "cache_salt": self.salt}
        if roll < 0.1:
            call = Call(self.server, **rng.choice(MISTAKES))
            return "refused rightly" if call.wait().status == 400 else "wrong"
        if roll < 0.25:  # each with a bias list of its own, to fill the caches
            bias = {str(token): rng.random() for token in range(100)}
            call = Call(self.server, **body | {"logit_bias": bias})
            time.sleep(rng.random() / 4)
            call.leave()
            return "abandoned"
        call = Call(self.server, **body).wait()
        if call.status != 200 or call.error:
            return "lost"
        return "right" if call.choices() == expected else "wrong"


def megabytes(processes: list[psutil.Process]) -> Figures:
    return {
        process.cmdline()[0].split(":")[-1].partition(".")[0]: process.memory_info().rss / 1e6
        for process in processes
    }


def run(server: Server, faults: Faults, minutes: int) -> bool:
    soak = Soak(server, faults)
    spared = server.replicas("EngineReplica")[0]  # never killed, so that a memory leak can show in it
    proxy = next(each for each in server.processes() if "ProxyActor" in each.cmdline()[0])
    watched, memory = [spared, proxy, *server.replicas("Ingress")], {}
    deadline = time.monotonic() + 60 * minutes
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(soak.client, seed, deadline) for seed in range(CLIENTS)]
        for minute in range(1, minutes + 1):
            time.sleep(KILL_SECONDS / 2)
            for victim in set(server.replicas("EngineReplica")) - {spared}:
                victim.kill()
            time.sleep(KILL_SECONDS / 2)
            memory[f"minute {minute}"] = megabytes(watched)
    outcomes = sum((client.result() for client in clients), Counter[str]())
    wait_for(lambda: not any(map(server.metric, USAGE_GAUGES)), pause=1)
    totals = {name: server.metric(f"{name}_total") for name in ("resumes", "num_preemptions")}
    show("Requests. No slot, page or bias row is still held.", {"count": {**outcomes, **totals}})
    show("Resident memory, MB", memory, transposed=True)
    warm, last = memory[f"minute {minutes // 3 + 1}"], memory[f"minute {minutes}"]
    flat = all(last[name] <= GROWTH_ALLOWED * size for name, size in warm.items())
    return flat and totals["resumes"] > 0 and not outcomes["wrong"] and not outcomes["lost"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, choices=range(1, 121), default=10, metavar="N")
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as name:
        folder, faults = Path(name), Faults(Path(name))
        (folder / "key").write_text("42")
        with serve(
            tiny_checkpoint(folder / "model"),
            environment=faults.environment | {"RAY_metrics_report_interval_ms": "5000"},
            replicas=2,
            threads=1,
            max_slots=8,
            kv_cache_tokens=768,
            speculate=2,
            bias_cache_bytes=100_000,
            watermark_key_file=folder / "key",
            metrics_port=free_port(),
        ) as server:
            passed = run(server, faults, minutes)
    raise SystemExit(0 if passed else "The soak failed.")


if __name__ == "__main__":
    main()
