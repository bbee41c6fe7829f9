"""Progress messages and signal handling for long-running commands."""

import logging
import signal
import sys

from sameseed.core.logs import JsonFormatter


def say(message: str) -> None:
    """Progress goes to standard error, so that standard output holds only results."""
    print(message, file=sys.stderr, flush=True)


def say_in_json(message: str) -> None:
    record = logging.makeLogRecord({"msg": " ".join(message.split()), "levelname": "INFO"})
    say(JsonFormatter().format(record))


def log_in_json() -> None:
    """For this process's own warnings, such as the hub's. Replicas set up their own log."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.getLogger("sameseed").addHandler(handler)


def interrupt_on_signals() -> None:
    """Raise KeyboardInterrupt on SIGINT, SIGTERM and SIGHUP, so that one code path cleans up."""
    # A shell starts background jobs with SIGINT ignored, so Python's own handler may be missing.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # ignored under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
