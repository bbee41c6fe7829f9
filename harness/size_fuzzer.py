"""Sends every field of every route at a large size, to a server that is watched for its memory and time.

It stops at the first request that gets a 5xx, adds too much memory to a process, or keeps the server busy
after its client has left. Run it as `python -m harness.size_fuzzer`.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from harness.large_bodies import fields_of, hardest_cases, make_case
from harness.servers import serve

MB = 10**6
BUSY_SECONDS = 30  # of CPU time, from when a client leaves
# As costly as real templates get: it indents JSON, and reads all later messages for each one.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}{{ documents or '' }}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for later in messages[loop.index:] if later.role == 'tool' %}{% endfor %}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}"
)


@dataclass
class Outcome:
    path: str
    field: str
    body_bytes: int
    status: int | None  # None if the client left
    seconds: float
    added_bytes: int

    def __str__(self):
        cost = f"{self.seconds:6.2f} s {self.added_bytes // MB:4} MB"
        return f"{cost} {self.status or 'left':4} {self.path} {self.field}, {self.body_bytes} bytes"


class Watch:
    """The memory and CPU time of a server's processes, from now on."""

    def __init__(self, root, max_added_bytes):
        self._processes = [root, *root.children(recursive=True)]
        self._before, self._max_added_bytes = self._memory(), max_added_bytes
        self.added_bytes = 0

    def check_memory(self):
        added = (size - self._before.get(process, 0) for process, size in self._memory().items())
        self.added_bytes = max(self.added_bytes, *added)
        assert self.added_bytes <= self._max_added_bytes, f"a process grew by {self.added_bytes // MB} MB"

    def wait_until_idle(self):
        start = earlier = self._cpu_seconds()
        while True:
            for _ in range(50):
                time.sleep(0.01)
                self.check_memory()
            if (now := self._cpu_seconds()) - earlier < 0.1:
                return
            earlier = now
            assert now - start < BUSY_SECONDS, "the server is still busy after its client left"

    def kill(self):
        self._read(psutil.Process.kill)

    def _memory(self):
        return self._read(lambda process: process.memory_info().rss)

    def _cpu_seconds(self):
        return sum(self._read(lambda process: sum(process.cpu_times()[:2])).values())

    def _read(self, measure):
        found = {}
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                found[process] = measure(process)
        return found


@dataclass
class Fuzzer:
    url: str
    root: psutil.Process
    max_added_bytes: int
    patience: float  # the seconds after which a client leaves

    def fuzz(self, size, seed, share=1.0):
        """Yield the `Outcome`s for every field, or for a `share` of them.

        The costliest sizes are just within a limit, so a field that is refused is sent again, smaller.
        """
        with urllib.request.urlopen(f"{self.url}/openapi.json") as reply:
            description = json.load(reply)
        fields = fields_of(description)
        for path, field in random.Random(seed).sample(fields, round(share * len(fields))):
            rng = random.Random(f"{seed} {path} {field}")
            for smaller in (1, 4, 16, 64):
                outcome = self.send(make_case(description, path, field, size // smaller, rng))
                yield outcome
                if outcome.status in (200, None):
                    break

    def send(self, case):
        watch, start = Watch(self.root, self.max_added_bytes), time.monotonic()
        with ThreadPoolExecutor(1) as client:
            try:
                answer = client.submit(_post, self.url, case, self.patience)
                while wait([answer], 0.01).not_done:
                    watch.check_memory()
                if (status := answer.result()) is None:
                    watch.wait_until_idle()
                assert status in (None, 200, 400, 404, 413), f"the status is {status}"
            except Exception as error:
                watch.kill()  # before it takes the machine's memory
                error.add_note(f"{case.field} on {case.path}: {case.body[:300]} ... {case.body[-200:]}")
                raise
        seconds = time.monotonic() - start
        return Outcome(case.path, case.field, len(case.body), status, seconds, watch.added_bytes)


def _post(url, case, patience):
    deadline = time.monotonic() + patience
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=patience)
    with closing(connection), suppress(TimeoutError):
        connection.request("POST", case.path.replace("{name}", "ensemble"), case.body)
        response = connection.getresponse()
        while time.monotonic() < deadline:
            if not (data := response.read1(MB)):
                return response.status
            assert b'"server_error"' not in data, data[-300:]
    return None


@contextmanager
def watched_server(tokenizer=None, on_ray=False):
    """A tiny model in other processes, which can be measured and killed. Yields a URL and the first one."""
    from harness.checkpoints import tiny_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        (key := Path(folder, "key")).write_text("42")
        settings = {
            "model": tiny_checkpoint(
                Path(folder, "model"), tokenizer=tokenizer, max_position_embeddings=8192
            ),
            "chat_template": TEMPLATE,
            "watermark_key_file": str(key),
            "watermark_detect_route": True,
            "speculate": 2,
        }
        with (_on_ray if on_ray else _without_ray)(settings) as (url, pid):
            yield url, psutil.Process(pid)


@contextmanager
def _on_ray(settings):
    with serve(**settings) as server:
        yield server.url, server.process.pid


@contextmanager
def _without_ray(settings):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve_locally, args=(settings, theirs))
    process.start()
    theirs.close()
    try:
        yield ours.recv(), process.pid
    finally:
        process.kill()
        process.join()


def _serve_locally(settings, parent):
    from harness.local_server import serve_locally

    with serve_locally(**settings) as server, suppress(EOFError):
        parent.send(server.url)
        parent.recv()  # ends if the parent dies


def main():
    parser = argparse.ArgumentParser(prog="python -m harness.size_fuzzer", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--bytes", type=int, nargs="+", default=[1_500_000, 16 << 20], help="of each body")
    parser.add_argument("--share", type=float, default=1.0, help="of the fields, for each seed and size")
    parser.add_argument("--hardest", action="store_true", help="send only the costliest known requests")
    parser.add_argument("--ray", action="store_true", help="run `sameseed serve`")
    args = parser.parse_args()

    from transformers import AutoTokenizer

    from harness.checkpoints import SMOL

    with watched_server(AutoTokenizer.from_pretrained(SMOL), args.ray) as (url, root):
        fuzzer = Fuzzer(url, root, 500 * MB, patience=120 if args.hardest else 5)
        runs = (fuzzer.fuzz(size, seed, args.share) for seed in args.seeds for size in args.bytes)
        for outcome in map(fuzzer.send, hardest_cases()) if args.hardest else chain.from_iterable(runs):
            print(outcome, flush=True)


if __name__ == "__main__":
    main()
