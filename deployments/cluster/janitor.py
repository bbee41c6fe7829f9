"""Clears away a private cluster when its driver ends, even by SIGKILL.

Ray ends its own children. Theirs take up to a minute to notice, holding the metrics port, or never do if
frozen. Run as a script, this file reads process ids until its input closes, and then kills those processes.
"""

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE_SECONDS = 10


class Janitor:
    def __init__(self, folder: Path) -> None:
        # In a session of its own, out of reach of signals sent to the driver's process group.
        command = [sys.executable, "-P", __file__, str(folder)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)
        self._not_ours = _descendants()

    def note_processes(self) -> None:
        """Put in its care every process that we have started since."""
        started = _descendants() - self._not_ours
        with suppress(BrokenPipeError):
            print(*(process.pid for process in started), file=self._process.stdin, flush=True)

    def clean_up(self) -> None:
        self._process.communicate()


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _watch(folder: str) -> None:
    processes = set()  # psutil remembers when each began, so an id that is used again is safe
    for line in sys.stdin:
        for pid in line.split():
            with suppress(psutil.NoSuchProcess):
                processes.add(psutil.Process(int(pid)))
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1])
