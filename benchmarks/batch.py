"""`sameseed batch`: its throughput against the bare engine's, and how its memory grows with the input."""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.rounds import Figures, alternate, seconds, show
from benchmarks.workloads import WORKLOADS
from harness.servers import COMMAND
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.settings import DEFAULT_MODEL, Settings
from sameseed.deployments.batch.job import run_batch
from sameseed.frontend.batch.feeder import Feeder
from sameseed.frontend.batch.lines import Line
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.batch.tally import Tally
from sameseed.frontend.service.service import BufferedResponse

Rows = list[dict[str, object]]

# Twice a CPU engine's slots, so that finished lines must be replaced.
REQUESTS = replace(WORKLOADS["batch"], clients=64)
TABLE = replace(REQUESTS, prompt_tokens=32, reply_tokens=32)
TEMPLATE = "Label this ticket: {text}"
WORDS = ["the", "order", "came", "late", "and", "my", "card", "was", "charged", "twice", "so", "refund"]

CLUSTER_ROWS, FILE_ROWS = 2_000, 100_000
FORMATS = [("csv", "parquet"), ("parquet", "csv"), ("jsonl", "jsonl")]  # each reader and each writer
CONSTANT_REPLY = {
    "choices": [{"message": {"content": "A late order."}, "finish_reason": "stop", "seed": 7}],
    "usage": {"prompt_tokens": 64, "completion_tokens": 4},
}


class Job(NamedTuple):
    reply_tokens: int
    busy_seconds: float  # from the first line sent to the last result
    other_seconds: float
    peak_bytes: int

    def pace(self) -> Figures:
        return {"tokens/s": self.reply_tokens / self.busy_seconds, "start and end, s": self.other_seconds}


def throughput(model: str, rounds: int) -> dict[str, Figures]:
    from benchmarks.cpu.engine import load, wave_of

    engine = load(model)
    fields = {"max_tokens": REQUESTS.reply_tokens, "ignore_eos": True} | REQUESTS.sampling

    def alone() -> Figures:
        spent = seconds(partial(engine.complete, wave_of(engine, REQUESTS)))
        return {"tokens/s": REQUESTS.clients * REQUESTS.reply_tokens / spent}

    def as_a_job() -> Figures:
        bodies = [{"prompt": REQUESTS.prompt()} | fields for _ in range(REQUESTS.clients)]
        return _job(model, bodies, "jsonl", "jsonl").pace()

    return alternate({"engine alone": alone, "sameseed batch": as_a_job}, rounds)


def table_throughput(model: str, rounds: int) -> dict[str, Figures]:
    """From CSV to Parquet. In each round, the engine alone gets the very prompts that the job makes."""
    from benchmarks.cpu.engine import load, wave_of

    engine, tokenizer = load(model), open_checkpoint(model).load_tokenizer()
    defaults = {"max_tokens": TABLE.reply_tokens, "ignore_eos": True, "seed": 7} | TABLE.sampling
    rows: Rows = []

    def prompt_of(row: dict[str, object]) -> tuple[int, ...]:
        chat = [{"role": "user", "content": TEMPLATE.format_map(row)}]
        return tuple(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    def alone() -> Figures:
        rows[:] = _tickets(TABLE.clients, TABLE.prompt_tokens)  # fresh, or the engine would have them cached
        requests = [
            msgspec.structs.replace(request, prompt=prompt_of(row), seed=defaults["seed"])
            for request, row in zip(wave_of(engine, TABLE), rows, strict=True)
        ]
        return {"tokens/s": len(rows) * TABLE.reply_tokens / seconds(partial(engine.complete, requests))}

    def as_a_job() -> Figures:
        flags = ["--template", TEMPLATE, "--request-defaults", json.dumps(defaults)]
        return _job(model, rows, "csv", "parquet", *flags).pace()

    return alternate({"engine alone": alone, "sameseed batch": as_a_job}, rounds)


def memory(model: str) -> dict[str, Figures]:
    """With constant replies and no cluster, since a million real ones take hours."""

    def peak(source: str, output: str, count: int) -> int:
        rows, options = _tickets(count), InputOptions(template=TEMPLATE, id_column="id")
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as fresh_process:
            files = _files(folder, rows, source, output)
            return fresh_process.submit(_peak_without_replicas, model, files, options).result()

    return {" to ".join(pair): _growth(partial(peak, *pair), FILE_ROWS) for pair in FORMATS}


def cluster_memory() -> dict[str, Figures]:
    from harness.checkpoints import tiny_checkpoint

    def peak(count: int) -> int:
        flags = ["--prompt-template", "{text}", "--request-defaults", '{"max_tokens": 1}']
        job = _job(model, _tickets(count, words=2), "csv", "parquet", *flags)
        speed["rows/s"] = count / job.busy_seconds
        return job.peak_bytes

    speed: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        model = str(tiny_checkpoint(folder))
        return {"a tiny model": _growth(peak, CLUSTER_ROWS) | speed}


def _growth(peak: Callable[[int], int], count: int) -> Figures:
    small, large = peak(count), peak(10 * count)
    figures = {"rows": count, "peak, MB": small / 1e6, "peak at 10 times the rows, MB": large / 1e6}
    return figures | {"bytes for each added row": (large - small) / (9 * count)}


def _tickets(count: int, words: int = 40) -> Rows:
    """They have few distinct words, so that the tokenizer's word cache does not add to the growth."""
    return [{"id": f"{n:07}", "text": " ".join(random.choices(WORDS, k=words))} for n in range(count)]


def _files(folder: str, rows: Rows, source: str, output: str) -> list[str]:
    path = f"{folder}/in.{source}"
    if source == "jsonl":
        Path(path).write_bytes(msgspec.json.Encoder().encode_lines(rows))
    else:  # pyarrow puts a million rows into one row group, which is the hardest to read in little memory
        write = pyarrow.csv.write_csv if source == "csv" else pyarrow.parquet.write_table
        write(pa.Table.from_pylist(rows), path)
    return [path, f"{folder}/out.{output}"]


def _job(model: str, rows: Rows, source: str, output: str, *flags: str) -> Job:
    with tempfile.TemporaryDirectory() as folder:
        command = [*COMMAND, "batch", *_files(folder, rows, source, output), "--model", model, *flags]
        started, peak = time.monotonic(), 0
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            while job.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, job.memory_info().rss)
                time.sleep(0.25)
            summary = job.stdout.read()
    found = re.search(r"(\d+) reply tokens in (\S+) s", summary.replace(",", ""))
    if job.returncode or not found:
        raise RuntimeError(summary)
    return Job(int(found[1]), float(found[2]), time.monotonic() - started - float(found[2]), peak)


def _peak_without_replicas(model: str, files: list[str], options: InputOptions) -> int:
    response = BufferedResponse(200, json.dumps(CONSTANT_REPLY).encode(), "", [])

    async def answer(url: str, body: bytes) -> BufferedResponse:
        return response

    def run(lines: Iterator[Line], tally: Tally, *_: object) -> None:
        feeder = Feeder(answer, tally.add)
        feeder.resize(64)
        asyncio.run(feeder.feed(lines))

    tally = run_batch(*files, Settings(model=model), print, run, options)
    if tally.output.ledger.failed:
        raise RuntimeError(tally.summary())
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["throughput", "table-throughput", "memory", "cluster-memory"])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    match arguments.part:
        case "throughput":
            show("A job on a file of requests", throughput(arguments.model, arguments.rounds))
        case "table-throughput":
            show("A job on a table", table_throughput(arguments.model, arguments.rounds))
        case "memory":
            show("The memory of a job's own process", memory(arguments.model), transposed=True)
        case "cluster-memory":
            show("The memory of a job's own process", cluster_memory(), transposed=True)


if __name__ == "__main__":
    main()
