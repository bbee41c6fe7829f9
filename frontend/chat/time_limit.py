"""A cap on a chat template's time. Some take the square of the number of messages, or of a tool's depth."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

CPU_SECONDS = 5
_CALLS_BETWEEN_CHECKS = 64


@contextmanager
def time_limit() -> Iterator[None]:
    """Raise `TimeoutError` in this thread once it has used `CPU_SECONDS`.

    Jinja has no such limit, but its sandbox calls a Python function for every lookup, which a tracer sees.
    """
    deadline, calls = time.thread_time() + CPU_SECONDS, count(1)

    def on_call(*_: object) -> None:
        if next(calls) % _CALLS_BETWEEN_CHECKS == 0 and time.thread_time() > deadline:
            raise TimeoutError(f"rendering took more than {CPU_SECONDS} s. Send fewer messages or tools.")

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)
