"""What a caller and an engine replica say to each other.

A call carries one `Submission`. Back comes a stream that opens with `News` or a `Refusal`. `None` in that
stream is a heartbeat from a replica that has yet to decide.
"""

from typing import Literal

from msgspec import Struct

from sameseed.protocol.messages import Failure, Output, Request

HEARTBEATS_IN_A_STALL = 4


class Submission(Struct, frozen=True, kw_only=True):
    requests: list[Request]
    stream: bool = False
    interval: int | None = None
    fingerprint: str | None = None  # that of the replies so far
    skip_queue_limit: bool = False


class News(Struct, frozen=True):
    """The requests are admitted. With no outputs, this says only that the replica lives."""

    fingerprint: str
    batches: list[list[Output]]


class Refusal(Struct, frozen=True):
    """This replica will not take the requests. Another may, unless they are at fault."""

    reason: Literal["full", "other fingerprint"] | Failure


Message = News | Refusal | None
