"""Runs the CPU benchmarks. Close everything else first."""

import argparse
import json
from functools import partial
from pathlib import Path

from benchmarks.cpu import (
    adapters,
    chart,
    engine,
    fairness,
    families,
    memory,
    roofline,
    sampler,
    serving,
    shards,
)
from benchmarks.rounds import alternate, show
from benchmarks.workloads import WORKLOADS
from sameseed.core.settings import DEFAULT_MODEL

PARTS = ["serving", "fairness", "sampler", "kernels", "overhead", "memory", "watermark", "speculation"]
ON_REQUEST = ["experts", "recurrence", "adapters", "shards"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS + ON_REQUEST, default=PARTS)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--settings", type=json.loads, default={}, help="of our server, as a JSON object")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", type=Path, help="where to draw the serving figures")
    peer = {"nargs": 2, "metavar": ("NAME", "TARGET"), "action": "append", "default": []}
    parser.add_argument(
        "--peer", help="an OpenAI-style server: its address, or a command with {port}", **peer
    )
    parser.add_argument("--llama", help="the same, for a llama.cpp server", **peer)
    return parser.parse_args()


def main() -> None:
    args = parse()
    model, rounds, loaded = args.model, args.rounds, engine.load(args.model, **args.settings)
    if "serving" in args.only:
        peers = {name: serving.Peer(target) for name, target in args.peer}
        peers |= {name: serving.Peer(target, llama=True) for name, target in args.llama}
        contenders = {
            "engine alone": partial(engine.run_workloads, loaded, args.workloads),
            "sameseed": partial(serving.measure_ours, model, args.workloads, **args.settings),
        }
        contenders |= {name: partial(peer.measure, model, args.workloads) for name, peer in peers.items()}
        results = alternate(contenders, rounds)
        show("Serving", results)
        if args.chart:
            chart.draw({name: results[name] for name in ("sameseed", *peers)}, args.chart)
    if "fairness" in args.only:
        show("A short request beside a large one", fairness.measure(model, rounds))
    if "sampler" in args.only:
        show("The sampler alone", sampler.compare(rounds))
    if "kernels" in args.only:
        show("Kernels, over all layers", roofline.compare(loaded.decoder, rounds), transposed=True)
    if "overhead" in args.only:
        show("A step outside the kernels", engine.overhead(loaded, rounds))
    if "memory" in args.only:
        show("Loading the weights", memory.measure(model, args.settings))
    if "watermark" in args.only:
        show("Watermarking", engine.watermarking(loaded, rounds))
    if "speculation" in args.only:
        show("Speculation, one greedy client", engine.speculation(loaded, model, rounds))
    if "experts" in args.only:
        show("A mixture of experts", families.experts(loaded, model, rounds))
    if "recurrence" in args.only:
        show("Gated DeltaNet", families.recurrence(rounds))
    if "adapters" in args.only:
        show("LoRA adapters", adapters.compare(loaded, model, rounds))
    if "shards" in args.only:
        show("Shards on CPU processes", shards.compare(model, rounds))


if __name__ == "__main__":
    main()
