"""A progress bar for a long call, on standard error if that is a terminal."""

import threading
from concurrent.futures import CancelledError
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from sameseed.llm.call import Call

QUIET_SECONDS = 2.0  # a shorter call shows nothing
_REFRESH_SECONDS = 0.2

_terminal = threading.Lock()  # the bars of two threads would overwrite each other


def show_progress(call: Call) -> None:
    """Returns when the call has ended, or as soon as it is clear that no bar can be shown."""
    if _ends_within(call, QUIET_SECONDS):
        return
    console = Console(stderr=True)
    if not (console.is_interactive and console.file.isatty()):
        return
    while not _terminal.acquire(blocking=False):
        if _ends_within(call, _REFRESH_SECONDS):
            return
    try:
        _draw_until_done(call, console)
    finally:
        _terminal.release()


def _draw_until_done(call: Call, console: Console) -> None:
    columns = BarColumn(), MofNCompleteColumn(), "replies, {task.fields[tokens]:,} tokens"
    # Redirecting standard output would send what other threads print to standard error.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=call.size, completed=call.finished, tokens=call.tokens)
        while not _ends_within(call, _REFRESH_SECONDS):
            bar.update(task, completed=call.finished, tokens=call.tokens, refresh=True)


def _ends_within(call: Call, seconds: float) -> bool:
    with suppress(TimeoutError, CancelledError):
        call.future.exception(seconds)
    return call.future.done()
