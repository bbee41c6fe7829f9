"""Tries every new grammar in a child process, under caps on time and memory, and remembers the verdict.

A 45-byte schema can make llguidance compile for ever, and a long chain of references overflows its stack.
Neither can be stopped or caught in the same process.
"""

import hashlib
import os
import pickle
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from sameseed.core.tokens.grammar_errors import explain

Job = Literal["check", "from_gbnf", "unsupported"]  # the functions of `trial_process`


class Caps(NamedTuple):
    cpu_seconds: float
    mebibytes: int


CAPS = Caps(4, 256)
FIRST_TRY_CAPS = Caps(0.1, 64)  # a usual grammar takes a few milliseconds
REMEMBERED_VERDICTS = 1024


class Verdict(NamedTuple):
    text: str = ""  # the result of `from_gbnf` or `unsupported`
    error: str = ""


class CostlyGrammar(Exception):
    """Raised in place of a wait for the second try, on a thread that has called `never_wait`."""


_this_thread = threading.local()


def never_wait() -> None:
    _this_thread.is_hurried = True


class Trials:
    """Costly grammars queue for a child of their own, so that the usual ones do not wait behind them."""

    def __init__(self) -> None:
        self._verdicts: OrderedDict[tuple[_Child, Job, bytes], Future[Verdict | None]] = OrderedDict()
        self._verdicts_lock = threading.Lock()
        self._first_try = _Child(FIRST_TRY_CAPS)
        self._second_try = _Child(CAPS)

    def verdict(self, job: Job, text: str) -> Verdict:
        limits = f"{CAPS.cpu_seconds} s and {CAPS.mebibytes} MiB"
        return (
            self._try_once(self._first_try, job, text)
            or self._try_once(self._second_try, job, text)
            or Verdict(error=f"it is too deep or too complex to compile within {limits}")
        )

    def _try_once(self, child: "_Child", job: Job, text: str) -> Verdict | None:
        """Callers with the same text share one try, even while it runs."""
        key, new = (child, job, hashlib.sha256(text.encode()).digest()), Future[Verdict | None]()
        is_first = child is self._first_try
        with self._verdicts_lock:
            verdict = self._verdicts.get(key, new)
            if not (is_first or verdict.done()) and hasattr(_this_thread, "is_hurried"):
                raise CostlyGrammar
            self._verdicts[key] = verdict
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > REMEMBERED_VERDICTS:
                self._verdicts.popitem(last=False)
        if verdict is new:
            try:
                verdict.set_result(child.run(job, text, keep=is_first))
            except BaseException as error:  # not the grammar's fault, so it is not remembered
                with self._verdicts_lock:
                    self._verdicts.pop(key, None)
                verdict.set_exception(error)
        return verdict.result()


class _Child:
    """Runs one job at a time. The process is started when needed, and exits when this one does."""

    def __init__(self, caps: Caps) -> None:
        script = Path(__file__).with_name("trial_process.py")
        self._command = [sys.executable, "-P", str(script), str(caps.cpu_seconds), str(caps.mebibytes << 20)]
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def run(self, job: Job, text: str, *, keep: bool) -> Verdict | None:
        """None if the job killed the process. `keep` saves the next job the 0.1 s that a start takes."""
        with self._lock:
            process, self._process = self._process or self._start(), None
            assert process.stdin
            assert process.stdout
            try:
                with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
                    pickle.dump((job, text), process.stdin)
                    process.stdin.flush()
                    result, error = pickle.load(process.stdout)
                    self._process = process if keep else None
                    return Verdict(result, explain(error))
            finally:
                if self._process is None:
                    process.communicate()  # closes the pipe, at which the process exits
            if process.returncode > 0:
                raise RuntimeError(f"{self._command} failed with status {process.returncode}")
            return None

    def _start(self) -> subprocess.Popen[bytes]:
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        # In a session of its own, or a Ctrl-C would kill it and so count against the grammar.
        return subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=nowhere, start_new_session=True
        )


trials = Trials()
os.register_at_fork(after_in_child=lambda: Trials.__init__(trials))  # the pipes and locks are the parent's
