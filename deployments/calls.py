"""What a caller and an engine replica say to each other.

A call carries one `Submission`. Back comes a stream that opens with `News` or a `Refusal`. `None` in that
stream is a heartbeat from a replica that has yet to decide.
"""

import hashlib
from typing import Literal

from msgspec import Struct

from sameseed.core.messages import Failure, Output, Request
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import names_in
from sameseed.workers.scheduling.sizes import default_slots

HEARTBEATS_IN_A_STALL = 4


class Submission(Struct, frozen=True, kw_only=True):
    requests: list[Request]
    stream: bool = False
    interval: int | None = None
    edition: bytes | None = None
    fingerprint: str | None = None  # that of the replies so far
    skip_queue_limit: bool = False


class News(Struct, frozen=True):
    """The requests are admitted. With no outputs, this says only that the replica lives."""

    fingerprint: str
    batches: list[list[Output]]


class Refusal(Struct, frozen=True):
    """This replica will not take the requests. Another may, unless they are at fault."""

    reason: Literal["full", "other edition", "other fingerprint"] | Failure


Message = News | Refusal | None


def slots_of(settings: Settings) -> int:
    """What each replica will have, known before any has loaded."""
    usual = default_slots(settings.device)
    return settings.max_slots or min(usual, settings.step_tokens or usual)


def edition_of(settings: Settings) -> bytes:
    """What a caller and a replica must share. In a rolling update, old and new ones run side by side."""
    values = [getattr(settings, name) for name in names_in(Scope.PLANNING)]
    return hashlib.sha256(repr(values).encode()).digest()[:16]
