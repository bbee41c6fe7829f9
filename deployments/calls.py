"""What a caller and an engine replica say to each other.

A call carries one `Submission`. Back comes a stream that opens with `News` or a `Refusal`. `None` in that
stream is a heartbeat from a replica that has yet to decide.
"""

import hashlib
from typing import Literal

from msgspec import Struct

from sameseed.protocol.messages import Failure, Output, Request
from sameseed.protocol.options import OPTIONS
from sameseed.protocol.settings import Settings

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


def edition_of(settings: Settings) -> bytes:
    """What a caller and a replica must share. In a rolling update, old and new ones run side by side."""
    names = [name for name, option in OPTIONS.items() if option.group in ("Model", "Watermark")]
    values = [getattr(settings, name) for name in (*names, "max_model_len")]
    return hashlib.sha256(repr(values).encode()).digest()[:16]
