"""The real `sameseed serve`, for tests and benchmarks. Everything here stays on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-P", "-c", "from sameseed.cli import main; main()"]
START_SECONDS = 400  # the first start on a machine compiles the kernels


@dataclass
class Cluster:
    """A running Ray cluster with Serve on `port`. It takes one server at a time."""

    address: str
    port: int
    environment: dict
    process: subprocess.Popen


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_file: Path
    metrics_port: int | None = None

    @property
    def log(self):
        return self.log_file.read_text()

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def replicas(self, deployment):
        """The processes of one deployment, on a server that started its own cluster."""
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if f":{deployment}" in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def process_named(self, name):
        return next(each for each in psutil.Process(self.process.pid).children() if each.name() == name)

    def cluster(self):
        """The cluster that this server started, for others to join."""
        raylet = self.process_named("raylet")
        address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
        return Cluster(address, int(self.url.rpartition(":")[2]), raylet.environ(), self.process)

    def metrics(self):
        """Every sample, as (name, labels, value)."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=30) as reply:
            lines = re.findall(r"^(ray_\w+)\{(.*)\} (\S+)$", reply.read().decode(), re.MULTILINE)
        return [(name, dict(re.findall(r'(\w+)="(.*?)"', labels)), float(n)) for name, labels, n in lines]

    def metric(self, name):
        """One of our metrics, summed over replicas."""
        return sum(value for found, _, value in self.metrics() if found == f"ray_sameseed_{name}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120, pause=0.1):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true after {seconds} s"
        time.sleep(pause)
    return result


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


@contextmanager
def serve(model, *, cluster=None, environment=None, command=COMMAND, **settings):
    """Serve `model` on a cluster of its own, or on `cluster`, which saves about half of the start."""
    placement = {"port": cluster.port, "ray_address": cluster.address} if cluster else {"port": free_port()}
    settings = {"model": model} | placement | settings
    with tempfile.TemporaryDirectory() as folder:
        config, log_file = Path(folder, "settings.yaml"), Path(folder, "log")
        config.write_text(json.dumps(settings, default=str, ensure_ascii=False))
        with log_file.open("w") as log:
            process = subprocess.Popen(
                [*command, "serve", "--config", config],
                env=(cluster.environment if cluster else os.environ) | (environment or {}),
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        server = Server(
            f"http://127.0.0.1:{settings['port']}", process, log_file, settings.get("metrics_port")
        )
        try:
            wait_for(lambda: f"at {server.url}" in server.log or process.poll() is not None, START_SECONDS)
            assert process.poll() is None, server.log
            yield server
        finally:
            _stop(process)
            if "pytest" in sys.modules:  # pytest shows captured output beside a failure
                print(server.log[-4000:])


@contextmanager
def ray_cluster(environment=None):
    """The private cluster that `sameseed serve` would start, with no model on it yet."""
    port = free_port()
    process = subprocess.Popen(
        [sys.executable, "-m", "harness.servers", str(port)],
        env=os.environ | (environment or {}),
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    with process:
        try:
            address, variables = json.loads(process.stdout.readline())
            yield Cluster(address, port, variables, process)
        finally:
            _stop(process)


def _stop(process):
    process.terminate()
    try:
        process.wait(timeout=90)
    finally:
        process.kill()


def _hold_cluster(port):
    from sameseed.commands.terminal import interrupt_on_signals
    from sameseed.core.settings.configuration import make_settings
    from sameseed.deployments.cluster import connected

    settings = make_settings(port=port)
    interrupt_on_signals()
    parent, sys.stdout = sys.stdout, sys.stderr  # Ray prints its workers' output, and would fill the pipe
    with suppress(KeyboardInterrupt), connected(settings):
        import ray

        from sameseed.deployments.cluster.launch import serving_http

        with serving_http(settings):
            address = ray.get_runtime_context().gcs_address
            variables = {**os.environ, "HOME": os.environ["RAY_TMPDIR"]}
            print(json.dumps([address, variables]), file=parent, flush=True)
            sys.stdin.read()  # ends if the tests die


if __name__ == "__main__":
    _hold_cluster(int(sys.argv[1]))
