"""Simulated time, so that a test of a timeout neither sleeps nor depends on the machine's load."""

import asyncio
import selectors

A_DAY = 86_400


class Clock(selectors.DefaultSelector):
    """Stands in for the `time` module. As an event loop's selector, it skips ahead instead of waiting."""

    now = 0.0

    def monotonic(self):
        return self.now

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        assert self.now < A_DAY, "the test does not end"
        self.now += timeout
        return super().select(0)

    def run(self, coroutine):
        """Once for each clock, since the loop closes its selector."""
        loop = asyncio.SelectorEventLoop(self)
        loop.time = self.monotonic
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(coroutine)
