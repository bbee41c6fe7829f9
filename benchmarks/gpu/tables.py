"""The report's Markdown tables. Each row is printed as soon as it is known."""

from collections.abc import Iterable, Iterator, Sequence

from sameseed.workers.check.finding import Finding


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def print_findings(findings: Iterable[Finding]) -> None:
    """Ends the part as failed unless all hold."""
    verdicts = []

    def rows() -> Iterator[tuple[str, ...]]:
        for finding in findings:
            verdicts.append(finding.holds)
            yield "ok" if finding.holds else "FAILED", f"{finding.subject} {finding.claim}", finding.detail

    print_table(["", "Check", "Detail"], rows())
    if not all(verdicts):
        raise SystemExit(f"{verdicts.count(False)} of {len(verdicts)} checks failed.")


def verdict(target: str, met: bool) -> str:
    """The targets are set for an H100, so a miss does not fail the report."""
    return f"{target}: {'met' if met else 'missed'}"
