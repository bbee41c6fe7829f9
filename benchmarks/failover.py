"""How soon 16 streams move when one of two engines is killed or frozen: `python -m benchmarks.failover`."""

import argparse
import re
import signal
import time
from datetime import datetime
from itertools import pairwise

import psutil

from benchmarks.rounds import Figures, show
from harness.clients import Call
from harness.servers import Server, free_port, serve, wait_for
from sameseed.core.settings import DEFAULT_MODEL

STREAMS = 16
BODY = {"prompt": "Once upon a time", "max_tokens": 64, "ignore_eos": True, "repetition_penalty": 1.2}
RESUMED = re.compile(r"(\S+ \S+) INFO request \w+ is resumed")


def start_streams(server: Server) -> list[Call]:
    return [Call(server, **BODY, seed=seed, stream=True) for seed in range(STREAMS)]


def resumptions(server: Server, since: float) -> list[float]:
    """Seconds until each lost stream was admitted again, by the ingress's log."""
    times = [
        datetime.strptime(text, "%Y-%m-%d %H:%M:%S,%f").timestamp() for text in RESUMED.findall(server.log)
    ]
    return [moment - since for moment in times if moment > since]


def loaded_engines(server: Server) -> set[str]:
    return {labels["replica"] for name, labels, _ in server.metrics() if name == "ray_sameseed_slots"}


def fail_one_engine(server: Server, fault: signal.Signals, expected: list[object]) -> Figures:
    engines, loaded = set(server.replicas("EngineReplica")), loaded_engines(server)
    calls = [call.begun() for call in start_streams(server)]
    signalled = time.time()
    next(iter(engines)).send_signal(fault)
    newcomers: set[psutil.Process] = wait_for(
        lambda: set(server.replicas("EngineReplica")) - engines, pause=0.25
    )
    replaced = time.time()
    if [call.choices() for call in calls] != expected or len(newcomers) != 1:
        raise SystemExit(f"After {fault.name}, the replies differ from the undisturbed run's.")
    wait_for(lambda: loaded_engines(server) - loaded, pause=0.5)
    moved = resumptions(server, signalled)
    return {
        "streams moved": len(moved),
        "last one admitted again, s": max(moved),
        "longest pause that a client saw, s": max(b - a for call in calls for a, b in pairwise(call.times)),
        "replacement started, s": replaced - signalled,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    frequent_metrics = {"RAY_metrics_report_interval_ms": "1000"}
    with serve(
        model, environment=frequent_metrics, replicas=2, threads=1, metrics_port=free_port()
    ) as server:
        expected: list[object] = [call.choices() for call in start_streams(server)]
        wait_for(lambda: len(loaded_engines(server)) == 2)
        results = {
            fault.name: fail_one_engine(server, fault, expected) for fault in (signal.SIGKILL, signal.SIGSTOP)
        }
    show(f"{model}: all {STREAMS} replies equal the undisturbed run's", results)


if __name__ == "__main__":
    main()
