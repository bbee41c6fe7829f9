"""One line of a check's report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    claim: str
    holds: bool
    detail: str = ""

    def __str__(self) -> str:
        verdict = "" if self.holds else "it is not true that "
        return f"{verdict}{self.subject} {self.claim}" + (f" ({self.detail})" if self.detail else "")
