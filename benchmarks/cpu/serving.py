"""The workloads over HTTP. A server runs only during its own turn, so that it takes no CPU from others."""

import shlex
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass

import psutil

from benchmarks.cpu import client
from benchmarks.rounds import Figures
from harness.servers import free_port, serve, wait_for

SETTLE_SECONDS, IDLE_SECONDS = 2, 3


@dataclass(frozen=True)
class Peer:
    target: str  # an address, or a command with {port} in it
    llama: bool = False  # whether it takes llama.cpp's forms of the penalty and the bans

    def measure(self, model: str, workloads: list[str]) -> Figures:
        with self._running() as url:
            return _run(url, model, workloads, self.llama)

    @contextmanager
    def _running(self) -> Iterator[str]:
        if self.target.startswith(("http://", "https://")):
            yield self.target.rstrip("/").removesuffix("/v1")
            return
        port = free_port()
        command, url = shlex.split(self.target.replace("{port}", str(port))), f"http://127.0.0.1:{port}"
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                wait_for(lambda: process.poll() is not None or _answers(f"{url}/health"), 600)
                if process.poll() is not None:
                    raise RuntimeError(f"{self.target} ended with status {process.returncode}")
                yield url
            finally:
                process.terminate()


def measure_ours(model: str, workloads: list[str], **settings: object) -> Figures:
    start = time.perf_counter()
    with redirect_stdout(None), serve(model, **settings) as server:  # `serve` prints the server's log
        ready = time.perf_counter() - start
        memory = sum(process.memory_full_info().pss for process in server.processes()) / 1e6
        figures = _run(server.url, model, workloads)
        (replica,) = server.replicas("EngineReplica")
        return (
            figures
            | {"ready, s": ready, "memory when ready, MB": memory}
            | _idle(server.processes(), replica)
        )


def _run(url: str, model: str, workloads: list[str], llama: bool = False) -> Figures:
    time.sleep(SETTLE_SECONDS)
    client.measure(url, "first-token", model, llama)  # warms it up
    return {
        figure: value
        for name in workloads
        for figure, value in client.measure(url, name, model, llama).items()
    }


def _idle(processes: list[psutil.Process], replica: psutil.Process) -> Figures:
    def used() -> tuple[float, float]:
        living = (process for process in processes if process.is_running())
        return sum(sum(process.cpu_times()[:2]) for process in living), sum(replica.cpu_times()[:2])

    before = used()
    time.sleep(IDLE_SECONDS)
    in_all, in_replica = (
        100 * (after - start) / IDLE_SECONDS for start, after in zip(before, used(), strict=True)
    )
    return {"idle, % of a core": in_all, "idle, % of a core in the replica": in_replica}


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False
