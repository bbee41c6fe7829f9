"""Writes results to the output, and reports progress and a summary."""

import asyncio
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from sameseed.frontend.batch.addresses import Address
from sameseed.frontend.batch.outputs import OutputFile
from sameseed.frontend.batch.results import Outcome, Result

SAVE_SECONDS = 5.0
FAILURES_SHOWN = 5


class Tally:
    def __init__(self, output: OutputFile, destination: Address, unit: str) -> None:
        """`destination` is the output that the user named, and `unit` is "line" or "row"."""
        self.output, self.destination, self._unit = output, destination, unit
        self.notes: list[str] = []  # further lines for the summary
        self._ledger = output.ledger
        self._earlier = output.ledger.done
        self._earlier_failures = output.ledger.failed
        self._tokens = 0
        self._failures: list[str] = []
        self._started = self._latest = time.monotonic()
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._task = self._bar.add_task("", total=self._ledger.count, completed=self._earlier)

    def warn_if_new(self, fingerprint: str, *of_adapters: str) -> None:
        """Call this before any line runs, with each `system_fingerprint` that a reply could have."""
        if self._ledger.fingerprints.keys() - {fingerprint, *of_adapters}:
            self._console.print(
                f"Warning: this run has system_fingerprint {fingerprint}, but earlier results have "
                f"{self._fingerprints()}, so one request may get different replies. "
                "Set expect_fingerprint to make this an error."
            )

    def add(self, result: Result) -> None:
        self.output.write(result)
        self._tokens += result.reply_tokens
        self._latest = time.monotonic()
        if result.message and len(self._failures) < FAILURES_SHOWN:
            self._failures.append(result.message)
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._ledger.done, description=self._pace())

    async def keep(self) -> None:
        """Until cancelled, save the output and show progress: a bar on a terminal, or else log lines."""
        self._started = time.monotonic()
        if self._console.is_terminal:
            self._bar.start()
        try:
            while True:
                await asyncio.sleep(SAVE_SECONDS)
                done = self._ledger.done
                await asyncio.to_thread(self.output.save)
                if not self._console.is_terminal:
                    self._console.print(
                        f"{done:,} of {self._ledger.count:,} {self._unit}s saved, {self._pace()}"
                    )
        finally:
            if self._console.is_terminal:
                self._bar.stop()

    def summary(self) -> str:
        ledger, totals = self._ledger, self._ledger.totals
        counts = f"{totals[Outcome.SUCCEEDED]:,} succeeded, {ledger.failed:,} failed"
        headline = f"{self._counted(ledger.count)}: {counts}. Results are in {self.destination.given}"
        lines = [*self._failures, headline, *self.notes]
        if ledger.fingerprints:
            lines.append(f"system_fingerprint: {self._fingerprints()}.")
        if self._earlier:
            lines.append(f"{self._earlier:,} were kept from an earlier run.")
        if self._earlier_failures:
            lines.append(f"Of those, {self._earlier_failures:,} failed. To retry them, remove their results.")
        if self._tokens:
            seconds = self._latest - self._started
            lines.append(f"{self._tokens:,} reply tokens in {seconds:.1f} s, {self._rate():,.0f} tokens/s.")
        if retriable := totals[Outcome.SERVER_ERROR]:
            lines.append(f"Run the same command again to retry the {retriable:,} with a 5xx.")
        return "\n".join(lines)

    def _fingerprints(self) -> str:
        counts = self._ledger.fingerprints.items()
        return " and ".join(f"{name} ({self._counted(count)})" for name, count in counts)

    def _counted(self, count: int) -> str:
        return f"{count:,} {self._unit}{'s' * (count != 1)}"

    def _pace(self) -> str:
        return f"{self._ledger.failed:,} failed, {self._rate():,.0f} tokens/s"

    def _rate(self) -> float:
        return self._tokens / (self._latest - self._started) if self._tokens else 0.0
