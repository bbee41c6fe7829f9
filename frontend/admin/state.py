"""`ServerState`: all that the admin routes can change, as one small value that every process can read."""

from http import HTTPStatus
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sameseed.core.errors import RequestError
from sameseed.frontend.body.wire import excerpt

PauseMode = Literal["abort", "wait", "keep"]

RETIRED_ADAPTERS = 4


class StoredAdapter(Struct, frozen=True):
    """Where the server keeps its own copy of an adapter."""

    digest: str
    keys: tuple[str, ...]


class Weights(Struct, frozen=True):
    folder: str  # the server's own copy
    source: str  # as the client named it
    abort: bool = False  # end the running replies, instead of waiting for them


class ServerState(Struct, frozen=True):
    launch: str  # names one deployed version of the application
    number: int = 0  # changes since the launch
    adapters: dict[str, StoredAdapter] = {}
    # The last few to be unloaded or replaced. Their replies may still have to continue on another replica.
    retired: tuple[StoredAdapter, ...] = ()
    weights: Weights | None = None
    weight_version: str = "default"
    pause: PauseMode | None = None

    @property
    def digests(self) -> dict[str, str]:
        return {name: adapter.digest for name, adapter in self.adapters.items()}

    @property
    def stored(self) -> set[StoredAdapter]:
        return {*self.adapters.values(), *self.retired}

    def check_free(self, name: str, *, in_place: bool) -> None:
        if name in self.adapters and not in_place:
            message = f"The adapter {excerpt(name)} is already loaded. To replace it, set load_inplace."
            raise RequestError(message, "lora_name")

    def with_adapter(self, name: str, adapter: StoredAdapter, *, in_place: bool) -> "ServerState":
        self.check_free(name, in_place=in_place)
        return replace(self._retiring(name), adapters=self.adapters | {name: adapter})

    def without_adapter(self, name: str) -> "ServerState":
        if name not in self.adapters:
            message = f"The adapter {excerpt(name)} is not loaded."
            raise RequestError(message, "lora_name", HTTPStatus.NOT_FOUND, "model_not_found")
        others = {each: adapter for each, adapter in self.adapters.items() if each != name}
        return replace(self._retiring(name), adapters=others)

    def _retiring(self, name: str) -> "ServerState":
        if name not in self.adapters:
            return self
        return replace(self, retired=(*self.retired, self.adapters[name])[-RETIRED_ADAPTERS:])
