"""What the HTTP application needs from whatever runs the engines."""

from collections.abc import AsyncIterator
from typing import Protocol

from sameseed.core.messages import Output, PackedBias, Request
from sameseed.core.tokens.vocabulary import Vocabulary


class Generation(Protocol):
    """Requests that have been admitted, all under one fingerprint."""

    @property
    def fingerprint(self) -> str: ...

    def __aiter__(self) -> AsyncIterator[list[Output]]:
        """Yield what is new until every request has had its last output.

        Failover is invisible here. Raises `RequestError` if the replies cannot be finished.
        """

    async def aclose(self) -> None:
        """Cancel what is left. It is always called, whether or not the outputs were read."""


class Backend(Protocol):
    async def normalize_bias(self, raw: bytes, vocabulary: Vocabulary) -> PackedBias | None:
        """Pack the raw JSON of a `logit_bias`, or raise `RequestError`."""

    async def generate(
        self, requests: list[Request], *, request_id: str, stream: bool, interval: int | None
    ) -> Generation:
        """Return once the requests are admitted, or raise `RequestError` (400, 429 or 503).

        `interval` is the caller's wish for the number of tokens in each batch of outputs. The call is
        cancelled if the client leaves meanwhile, and must then leave nothing behind.
        """

    async def ready(self) -> bool:
        """Whether a request would be served, or would wake a service that is scaled to zero."""
