"""What the admin routes need from whatever runs the engines."""

from typing import Protocol

from sameseed.core.checkpoint.adapter import Adapter
from sameseed.frontend.admin.state import PauseMode, ServerState, Weights


class Control(Protocol):
    """A change is in effect everywhere when its call returns. After a `RequestError`, nothing has changed."""

    async def state(self) -> ServerState:
        """The latest, whichever process made it."""

    async def load_adapter(self, name: str, adapter: Adapter, *, in_place: bool) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...

    async def pause(self, mode: PauseMode | None) -> None:
        """None resumes."""

    async def update_weights(self, weights: Weights, version: str | None) -> int:
        """It takes over the copy in `weights.folder`. Returns how many requests had to wait."""

    async def clear_cache(self) -> None: ...

    async def open_requests(self) -> int: ...

    async def dtype(self) -> str:
        """That of the weights, as torch prints it."""
