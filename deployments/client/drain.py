"""A stopping server admits no request, and gives the open ones a deadline."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from sameseed.core.errors import RequestError


class Drain:
    def __init__(self) -> None:
        self._deadline: float | None = None
        self._waits: set[asyncio.Timeout] = set()

    @property
    def begun(self) -> bool:
        return self._deadline is not None

    def begin(self, seconds: float) -> None:
        if not self.begun:
            self._deadline = asyncio.get_running_loop().time() + seconds
            for wait in self._waits:
                wait.reschedule(self._deadline)

    def refuse_if_begun(self) -> None:
        if self.begun:
            raise _stopping("The server is stopping, and takes no new requests.")

    @asynccontextmanager
    async def until_the_deadline(self) -> AsyncIterator[None]:
        """Interrupt the block with a `RequestError`, which each dialect reports in its own way."""
        wait = asyncio.timeout_at(self._deadline)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            message = "The server is stopping, and the reply did not finish within drain_timeout."
            raise _stopping(message) from None
        finally:
            self._waits.discard(wait)


def _stopping(message: str) -> RequestError:
    return RequestError(message, status=HTTPStatus.SERVICE_UNAVAILABLE, code="stopping")
