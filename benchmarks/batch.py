"""`sameseed batch`: its throughput against the bare engine's, and how its memory grows with the input."""

import argparse
import asyncio
import json
import multiprocessing
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.rounds import Figures, alternate, seconds, show
from benchmarks.workloads import WORKLOADS
from harness.servers import COMMAND
from sameseed.core.settings import DEFAULT_MODEL, Settings
from sameseed.deployments.batch.job import run_batch
from sameseed.frontend.batch.feeder import Feeder
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.batch.tally import Tally
from sameseed.frontend.service.service import BufferedResponse

WORKLOAD = WORKLOADS["batch"]
THROUGHPUT_LINES = 64  # twice a CPU engine's slots, so that finished lines must be replaced
JOB_LINES, FILE_LINES = 2_000, 50_000


def throughput(model: str, rounds: int) -> dict[str, Figures]:
    from benchmarks.cpu.engine import load, wave_of

    engine, fields = load(model), {"max_tokens": WORKLOAD.reply_tokens, "ignore_eos": True}

    def alone() -> Figures:
        requests = wave_of(engine, replace(WORKLOAD, clients=THROUGHPUT_LINES))
        return {
            "tokens/s": len(requests) * WORKLOAD.reply_tokens / seconds(partial(engine.complete, requests))
        }

    def as_a_job() -> Figures:
        bodies = ({"prompt": WORKLOAD.prompt()} | fields | WORKLOAD.sampling for _ in range(THROUGHPUT_LINES))
        started = time.monotonic()
        tokens, spent, _ = _job(model, bodies)
        return {"tokens/s": tokens / spent, "start and end, s": time.monotonic() - started - spent}

    return alternate({"engine alone": alone, "sameseed batch": as_a_job}, rounds)


def memory(model: str, tiny_model: str) -> dict[str, Figures]:
    """Also runs with constant replies: a real job needs hours before a few bytes a line show in its RSS."""

    def real(count: int) -> int:
        _, spent, peak = _job(tiny_model, _short_lines(count))
        speed["lines/s"] = count / spent
        return peak

    def without_replicas(count: int) -> int:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            return fresh_process.submit(_peak_without_replicas, model, count).result()

    speed: Figures = {}
    return {
        "a tiny model": _growth(real, JOB_LINES) | speed,
        "constant replies": _growth(without_replicas, FILE_LINES),
    }


def _growth(peak: Callable[[int], int], count: int) -> Figures:
    small, large = peak(count), peak(10 * count)
    figures = {"lines": count, "peak, MB": small / 1e6, "peak at 10 times the lines, MB": large / 1e6}
    return figures | {"bytes for each added line": (large - small) / (9 * count)}


def _short_lines(count: int) -> Iterator[dict[str, object]]:
    """Lines with few distinct words, so that the tokenizer's word cache does not add to the growth."""
    return ({"custom_id": f"request-{n}", "prompt": f"Line {n % 10}", "max_tokens": 1} for n in range(count))


def _files(folder: str, bodies: Iterable[dict[str, object]]) -> list[str]:
    with Path(folder, "in").open("w") as file:
        file.writelines(json.dumps(body) + "\n" for body in bodies)
    return [f"{folder}/in", f"{folder}/out"]


def _job(model: str, bodies: Iterable[dict[str, object]]) -> tuple[int, float, int]:
    """Reply tokens, the seconds from the first line sent to the last result, and the job's peak bytes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*COMMAND, "batch", *_files(folder, bodies), "--model", model]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            peak = 0
            while job.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, job.memory_info().rss)
                time.sleep(0.25)
            summary = job.stdout.read()
    found = re.search(r"(\d+) reply tokens in (\S+) s", summary.replace(",", ""))
    if job.returncode or not found:
        raise RuntimeError(summary)
    return int(found[1]), float(found[2]), peak


def _peak_without_replicas(model: str, count: int) -> int:
    async def answer(url: str, body: bytes) -> BufferedResponse:
        return BufferedResponse(200, b"{}", "", [])

    def run(lines: Iterator[Line], tally: Tally, *_: object) -> None:
        feeder = Feeder(answer, tally.add)
        feeder.resize(64)
        asyncio.run(feeder.feed(lines))

    with tempfile.TemporaryDirectory() as folder:
        run_batch(*_files(folder, _short_lines(count)), Settings(model=model), print, run)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["throughput", "memory"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part == "throughput":
        show("A batch job", throughput(arguments.model, arguments.rounds))
        return
    from harness.checkpoints import tiny_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        show("The memory of a batch job's own process", memory(arguments.model, str(tiny_checkpoint(folder))))


if __name__ == "__main__":
    main()
