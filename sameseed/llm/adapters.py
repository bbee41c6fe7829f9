"""The adapters of an `LLM`, whose names may change while other threads are picking them."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sameseed.core.checkpoint.adapter import open_adapter
from sameseed.core.errors import SetupError
from sameseed.core.served_adapters import naming
from sameseed.frontend.planning.model import ServedModel

if TYPE_CHECKING:
    from sameseed.workers.engine import Engine


class Adapters:
    """The engine keeps an adapter while it has a user: a name, or a call that is on its way there."""

    def __init__(self, model: ServedModel, engine: "Engine") -> None:
        self._model, self._engine = model, engine
        self._lock = threading.Lock()
        self._users = Counter(model.adapters.values())  # by digest

    def load(self, name: str, location: str) -> None:
        self._check_name(name)
        with naming(name):
            adapter = open_adapter(location, self._model.settings.max_adapter_rank)
            with self._lock:
                self._engine.add_adapter(adapter)
                self._users[adapter.digest] += 1
                before = self._model.adapters
                self._model.adapters = {**before, name: adapter.digest}
                self._release(before.get(name))

    def unload(self, name: str) -> None:
        self._check_name(name)
        with self._lock:
            if name not in (before := self._model.adapters):
                raise SetupError(f"no adapter is loaded under the name {name!r}")
            self._model.adapters = {other: digest for other, digest in before.items() if other != name}
            self._release(before[name])

    @contextmanager
    def holding(self, name: str | None) -> Iterator[str | None]:
        """The digest of the adapter that `model=name` picks now, or None for the base."""
        with self._lock:
            if digest := self._model.adapter_of(name):
                self._users[digest] += 1
        try:
            yield digest
        finally:
            with self._lock:
                self._release(digest)

    def _release(self, digest: str | None) -> None:
        if digest is not None:
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._engine.remove_adapter(digest)

    def _check_name(self, name: object) -> None:
        if not (name and isinstance(name, str)):
            raise SetupError(f"an adapter's name must be a string that is not empty, not {name!r}")
        if name in self._model.names:
            raise SetupError(f"{name!r} is the name of the model itself")
