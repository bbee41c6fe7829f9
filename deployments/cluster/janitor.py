"""Removes a private cluster's processes and files when its driver ends, even by SIGKILL.

Ray stops only its direct children. Their children take up to a minute to notice, holding the metrics port
meanwhile, and frozen ones never do. So the driver runs this file as a script, which reads process ids from
its input, and kills those processes when the input closes.
"""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

EXIT_WAIT_SECONDS = 10


class Janitor:
    def __init__(self, folder: Path) -> None:
        # In a session of its own, out of reach of signals sent to the driver's process group.
        command = [sys.executable, "-P", __file__, str(folder)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)
        self._seen = _descendants()

    def watch_new_processes(self) -> None:
        """Send the script the id of every descendant that has started since the last call."""
        descendants = _descendants()
        started, self._seen = descendants - self._seen, descendants
        with suppress(BrokenPipeError):
            print(*(process.pid for process in started), file=self._process.stdin, flush=True)

    def clean_up(self) -> None:
        self._process.communicate()


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _watch(folder: str) -> None:
    processes = set()  # psutil checks start times, so it will not kill a process that reuses an id
    for line in sys.stdin:
        for pid in line.split():
            with suppress(psutil.NoSuchProcess):
                processes.add(psutil.Process(int(pid)))
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1])
