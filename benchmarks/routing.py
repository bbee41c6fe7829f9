"""How much of one replica's prefix-cache hits two replicas keep: `python -m benchmarks.routing`."""

import argparse
import json
import random
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.rounds import Figures, show
from harness.servers import Server, free_port, serve, wait_for
from sameseed.core.settings import DEFAULT_MODEL

CLIENTS = 8
TURNS = 5
WORDS = ["river", "stone", "market", "winter", "garden", "letter", "engine", "harbour", "forest", "window"]
SYSTEM = "You are a patient assistant. Answer each question in one short and plain sentence. " * 3
LAYOUTS = {"1 replica": (1, 1), "2 replicas": (2, 1), "2 replicas, 2 ingresses": (2, 2)}


def chat(server: Server, number: int) -> Counter[str]:
    """One conversation's prompt tokens, and how many of them were cached."""
    draw, tokens = random.Random(number), Counter[str]()
    messages = [{"role": "system", "content": SYSTEM}]
    for _ in range(TURNS):
        messages.append({"role": "user", "content": " ".join(draw.choices(WORDS, k=draw.randint(20, 60)))})
        body = {"messages": messages, "max_tokens": draw.randint(8, 24), "seed": number}
        with urllib.request.urlopen(f"{server.url}/v1/chat/completions", json.dumps(body).encode()) as reply:
            answer = json.load(reply)
        messages.append(answer["choices"][0]["message"])
        usage = answer["usage"]
        tokens.update(prompt=usage["prompt_tokens"], cached=usage["prompt_tokens_details"]["cached_tokens"])
    return tokens


def prompt_tokens_by_replica(server: Server) -> list[float]:
    return [value for name, _, value in server.metrics() if name == "ray_sameseed_prompt_tokens_total"]


def measure(model: str, chats: int, replicas: int, ingresses: int) -> Figures:
    settings = {
        "replicas": replicas,
        "ingress_replicas": ingresses,
        "metrics_port": free_port(),
        "threads": 1,
    }
    frequent_metrics = {"RAY_metrics_report_interval_ms": "1000"}
    with (
        serve(model, environment=frequent_metrics, **settings) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        tokens = sum(pool.map(partial(chat, server), range(chats)), Counter[str]())
        wait_for(lambda: sum(prompt_tokens_by_replica(server)) == tokens["prompt"], pause=1)
        busiest = max(prompt_tokens_by_replica(server))
    return {
        "prompt tokens": tokens["prompt"],
        "cached tokens": tokens["cached"],
        "busiest replica's share, %": 100 * busiest / tokens["prompt"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--chats", type=int, default=32)
    args = parser.parse_args()
    results = {name: measure(args.model, args.chats, *layout) for name, layout in LAYOUTS.items()}
    for figures in results.values():
        figures["of one replica's hits, %"] = (
            100 * figures["cached tokens"] / results["1 replica"]["cached tokens"]
        )
    show(f"{args.model}: {args.chats} chats of {TURNS} turns, {CLIENTS} at a time", results)


if __name__ == "__main__":
    main()
