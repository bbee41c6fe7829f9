"""Mixed requests through faults, updates and greedy requests: `python -m benchmarks.soak`.

It fails on a wrong reply, on one lost elsewhere than on a dead ingress or proxy, on a slot or page still
held, on memory that grows, and on 20 s without service after a dead proxy or a frozen ingress.
"""

import argparse
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from signal import SIGKILL, SIGSTOP

from benchmarks.rounds import Figures, show
from benchmarks.soak.trials import Trials, megabytes
from harness.servers import wait_for

Kinds = dict[str, tuple[int, Callable[[Trials], None]]]  # by name, a share of 100 faults and the action

# These come first, and leave one engine, the ingress and the proxy running, to have their memory watched.
SPARING: Kinds = {
    "engine-killed": (10, lambda trials: trials.signal_engine(SIGKILL)),
    "engine-frozen": (3, lambda trials: trials.signal_engine(SIGSTOP)),
    "bias-cache-killed": (9, lambda trials: trials.kill("BiasCache")),
    "controller-killed": (4, lambda trials: trials.kill("ServeController")),
}
OTHERS: Kinds = {
    "greedy-request": (30, Trials.send_greedy_request),
    "engine-raises": (3, lambda trials: trials.break_engine("raise")),
    "engine-hangs": (2, lambda trials: trials.break_engine("hang")),
    "ingress-killed": (10, lambda trials: trials.signal_front("Ingress", SIGKILL)),
    "ingress-frozen": (4, lambda trials: trials.signal_front("Ingress", SIGSTOP)),
    "proxy-killed": (10, lambda trials: trials.signal_front("ProxyActor", SIGKILL)),
    "proxy-frozen": (2, lambda trials: trials.signal_front("ProxyActor", SIGSTOP)),
    "update": (5, Trials.update),
    "update-with-bad-weights": (2, lambda trials: trials.fail_update("engine")),
    "update-with-bad-template": (2, lambda trials: trials.fail_update("ingress")),
    "sigterm": (2, Trials.stop_and_start),
    "raylet-killed": (2, Trials.kill_raylet_and_start),
}
KINDS = SPARING | OTHERS
LONGEST_OUTAGE_SECONDS = {"proxy-killed": 20, "ingress-frozen": 20}
LONGEST_FAULT_SECONDS = 600
GROWTH_ALLOWED = 1.05
FAULTS_TO_WARM_UP = 8  # memory is compared from then on
USAGE_GAUGES = ("num_requests_running", "num_requests_waiting", "pages_used", "bias_rows_used")
COUNT, OUTAGE = "faults", "longest time with no reply, s"


class Soak:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.by_kind: dict[str, Figures] = {}
        self.memory: list[Figures] = []

    def run(self, names: list[str], after_each: Callable[[], None] = lambda: None) -> None:
        with self.trials.traffic.running(LONGEST_FAULT_SECONDS * len(names)):
            self._wait_for_replies()
            for name in names:
                self._inflict(name)
                after_each()
        wait_for(lambda: not any(map(self.trials.server.metric, USAGE_GAUGES)), pause=1)

    def note_memory(self) -> None:
        (proxy,), (ingress,) = map(self.trials.server.replicas, ("ProxyActor", "Ingress"))
        watched = {"engine": self.trials.spared, "proxy": proxy, "ingress": ingress}
        self.memory.append({name: megabytes(process) for name, process in watched.items()})

    def complaints(self) -> list[str]:
        found = [outcome for outcome in self.trials.traffic.outcomes if outcome.startswith(("wrong", "lost"))]
        for name, figures in self.by_kind.items():
            if figures[OUTAGE] > LONGEST_OUTAGE_SECONDS.get(name, math.inf):
                found.append(f"no reply for {figures[OUTAGE]:.0f} s after {name}")
        if warm := self.memory[FAULTS_TO_WARM_UP:]:
            found += [
                f"the {name} grew" for name, size in warm[0].items() if warm[-1][name] > GROWTH_ALLOWED * size
            ]
        return found

    def _inflict(self, name: str) -> None:
        traffic, began = self.trials.traffic, time.monotonic()
        before = Counter(traffic.outcomes)
        KINDS[name][1](self.trials)
        self._wait_for_replies()
        times = [began, *(moment for moment in traffic.reply_times if moment > began)]
        outage = max(later - earlier for earlier, later in pairwise(times))
        figures = self.by_kind.setdefault(name, {COUNT: 0, OUTAGE: 0})
        figures |= {COUNT: figures[COUNT] + 1, OUTAGE: max(figures[OUTAGE], outage)}
        print(f"{name}: {time.monotonic() - began:.0f} s, {dict(traffic.outcomes - before)}", flush=True)

    def _wait_for_replies(self) -> None:
        """So that the next fault finds requests in flight."""
        times = self.trials.traffic.reply_times
        wanted = len(times) + 3
        wait_for(lambda: len(times) >= wanted)


def draw(kinds: Kinds, faults: int, only: list[str]) -> list[str]:
    names = [name for name in kinds if name in only for _ in range(math.ceil(kinds[name][0] * faults / 100))]
    return random.Random(0).sample(names, len(names))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="at least this many. 1 runs each kind once.")
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        soak = Soak(trials := Trials(Path(folder), cleanup))
        if names := draw(SPARING, args.faults, args.only):
            soak.run(names, soak.note_memory)
        totals = {name: trials.server.metric(f"{name}_total") for name in ("resumes", "num_preemptions")}
        if names := draw(OTHERS, args.faults, args.only):
            soak.run(names)
    show("Faults", soak.by_kind, transposed=True)
    show("Requests. No slot, page or bias row is still held.", {"count": dict(trials.traffic.outcomes)})
    show("In the sparing faults", {"count": totals})
    memory = {f"after fault {number}": each for number, each in enumerate(soak.memory, start=1)}
    show("Resident memory, MB", memory, transposed=True)
    complaints = soak.complaints()
    if "engine-killed" in args.only and not totals["resumes"]:
        complaints.append("no reply was resumed, so failover went untested")
    raise SystemExit(f"The soak failed: {'; '.join(complaints)}." if complaints else 0)


if __name__ == "__main__":
    main()
