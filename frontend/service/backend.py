"""What the service needs from whatever runs the engines: a Ray cluster, or an engine in this process."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

from sameseed.core.messages import Output, PackedBias, Request
from sameseed.core.tokens.vocabulary import Vocabulary


@dataclass
class History:
    """What has happened to a generation, for the log. Times are this process's `time.monotonic()`."""

    submitted_at: float
    started_at: float | None = None  # when its first sequence got a slot
    first_output_at: float | None = None
    resumptions: int = 0


class Generation(Protocol):
    """The output stream of admitted requests, which all run under one `system_fingerprint`."""

    history: History

    @property
    def fingerprint(self) -> str: ...

    def __aiter__(self) -> AsyncIterator[list[Output]]:
        """Yield batches of new outputs until every request has had its last output.

        Failover is invisible here. Raises `RequestError` if the replies cannot be finished.
        """

    async def aclose(self) -> None:
        """Cancel the unfinished requests. It is always called once, whether or not the outputs were read."""


class Backend(Protocol):
    async def normalize_bias(self, raw: bytes, vocabulary: Vocabulary) -> PackedBias | None:
        """Pack the raw JSON of a `logit_bias`, or raise `RequestError`."""

    async def generate(
        self,
        requests: list[Request],
        *,
        request_id: str,
        stream: bool,
        interval: int | None,
        chat_opening: bytes | None = None,
    ) -> Generation:
        """Return once the requests are admitted, or raise `RequestError` (400, 429 or 503).

        `interval` is the client's `stream_interval`: the tokens wanted in each batch of outputs. If the
        client disconnects meanwhile, this call is cancelled, and must leave no request in an engine.
        `chat_opening` is `Conversation.opening_digest`, for sending a chat's turns to one replica.
        """

    async def ready(self) -> bool:
        """Whether a request would be served, or would wake a service that is scaled to zero."""
