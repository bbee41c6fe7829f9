"""What the soak does to its server. Each method returns once the server is whole again."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.soak.traffic import CUT, TURNED_AWAY, Body, Traffic
from harness.checkpoints import tiny_checkpoint
from harness.clients import Call, Faults, is_ready
from harness.servers import Server, free_port, serve, survivors, wait_for
from harness.updates import deploy, with_unloadable_weights

GREEDY_MEGABYTES = 500  # the most that one request may add to a process
GREEDY: list[Body] = [
    {"structured_outputs": {"json": {"type": "integer", "multipleOf": 99999989}}},
    {"prompt": [[5]] * 256, "stop_token_ids": [7] * 49_000, "max_tokens": 1},
    {"path": "/tokenize", "prompt": "word " * 3_000_000, "return_token_ids": None},
    {"n": 128, "max_tokens": 16, "ignore_eos": True},
    {"prompt": [5] * 500, "echo": True, "logprobs": 20, "n": 34, "max_tokens": 1},
]


class Trials:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        (folder / "key").write_text("42")
        model = tiny_checkpoint(folder / "model")
        self._unloadable = with_unloadable_weights(model, folder / "unloadable")
        self._settings: Body = {"model": model, "replicas": 2, "threads": 1, "max_slots": 8, "speculate": 2}
        self._settings |= {"kv_cache_tokens": 768, "bias_cache_bytes": 100_000, "drain_timeout": 60}
        self._settings |= {"watermark_key_file": folder / "key", "step_timeout": 5}
        self._ports = {"port": free_port(), "metrics_port": free_port()}
        self._faults, self._running = Faults(folder), cleanup.enter_context(ExitStack())
        self._greedy, self._versions = itertools.cycle(GREEDY), itertools.count(1)
        self.server = self._start()
        self.spared = self.server.replicas("EngineReplica")[0]  # so that a memory leak can show in it
        self.traffic = Traffic(self.server, self._faults)

    def signal_engine(self, number: signal.Signals) -> None:
        _end(next(each for each in self.server.replicas("EngineReplica") if each != self.spared), number)
        self._wait_for_both_engines()

    def break_engine(self, how: str) -> None:
        body = {"max_tokens": 20, "ignore_eos": True, "seed": 1}
        expected = Call(self.server, **body).choices()
        assert Call(self.server, **body, cache_salt=self._faults.salt(how)).choices() == expected
        self._wait_for_both_engines()

    def kill(self, name: str) -> None:
        """A process that holds no connection of a client."""
        (victim,) = self.server.replicas(name)
        _end(victim, signal.SIGKILL)
        wait_for(lambda: self.server.replicas(name), pause=0.5)

    def signal_front(self, name: str, number: signal.Signals) -> None:
        """The ingress or the proxy."""
        (victim,) = self.server.replicas(name)
        with ExitStack() as excuses:
            if name == "ProxyActor":
                excuses.enter_context(self.traffic.excusing(TURNED_AWAY))
            with self.traffic.excusing(CUT):
                _end(victim, number)
            wait_for(lambda: is_ready(self.server))

    def send_greedy_request(self) -> None:
        before = {process: megabytes(process) for process in self.server.processes()}
        body = next(self._greedy)
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(lambda: Call(self.server, **body).wait().status)
            while wait([answer], timeout=0.1).not_done:
                growth = max(megabytes(process) - size for process, size in before.items())
                assert growth < GREEDY_MEGABYTES, f"a request with {list(body)} took {growth:.0f} MB"
        assert answer.result() in (200, 400, 413), f"a request with {list(body)} got {answer.result()}"

    def update(self) -> None:
        """`reasoning_share` changes the planning digest and the fingerprint, but no text completion."""
        self._settings["reasoning_share"] = 1 / (1 + next(self._versions))
        assert deploy(self.server.cluster(), **self._settings) == "RUNNING"
        self._wait_for_both_engines()

    def fail_update(self, half: str) -> None:
        """Then roll back, as an operator would."""
        change = {"engine": {"model": self._unloadable}, "ingress": {"chat_template": "{% if"}}[half]
        assert deploy(self.server.cluster(), **self._settings | change) == "DEPLOY_FAILED"
        assert is_ready(self.server)
        assert deploy(self.server.cluster(), **self._settings) == "RUNNING"
        self._wait_for_both_engines()

    def stop_and_start(self) -> None:
        with self.traffic.excusing(TURNED_AWAY):
            self.server.process.terminate()
            wait_for(lambda: not is_ready(self.server))
            with self.traffic.excusing(CUT, since=time.monotonic()):  # the exit may cut a refusal short
                assert self.server.process.wait(120) == 0
            self.server = self._start()

    def kill_raylet_and_start(self) -> None:
        with self.traffic.excusing(TURNED_AWAY):
            with self.traffic.excusing(CUT):
                self.server.process_named("raylet").kill()
                assert self.server.process.wait(120) == 2
            self.server = self._start()

    def _start(self) -> Server:
        self._running.close()
        environment = self._faults.environment | {"RAY_metrics_report_interval_ms": "5000"}
        return self._running.enter_context(serve(environment=environment, **self._settings, **self._ports))

    def _wait_for_both_engines(self) -> None:
        self.traffic.salt = salt = self._faults.salt("slow")
        wait_for(lambda: len(set(self._faults.replicas(salt))) == 2, 300, pause=0.25)


def megabytes(process: psutil.Process) -> float:
    with suppress(psutil.NoSuchProcess):
        return float(process.memory_info().rss / 1e6)
    return 0


def _end(victim: psutil.Process, number: signal.Signals) -> None:
    """After SIGSTOP, it is Serve that kills the process."""
    victim.send_signal(number)
    wait_for(lambda: not survivors([victim]))
    time.sleep(0.5)  # until the others have noticed
