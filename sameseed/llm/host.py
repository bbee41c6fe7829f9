"""All that an open `LLM` holds: the engine, the service, and the event loop on which calls run."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.fingerprint import derived
from sameseed.core.served_adapters import add_adapters, digests_of, with_adapters
from sameseed.core.settings import Settings
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.service.service import Service
from sameseed.llm.adapters import Adapters
from sameseed.llm.call import CLOSED, Call, result_of
from sameseed.local_backend import LocalBackend

if TYPE_CHECKING:
    from sameseed.workers.weight_updates import Pairs

_engine_processes: set[int] = set()  # the id of this process, or of the one it was forked from, once it loads


class Host:
    def __init__(self, settings: Settings) -> None:
        # These import torch, which takes seconds.
        from sameseed.workers.startup import load_engine
        from sameseed.workers.weight_updates import WeightUpdates

        checkpoint = open_checkpoint(settings.model, settings.revision, weights=True)
        settings, adapters = with_adapters(settings, checkpoint)
        self.model = ServedModel(settings, checkpoint, digests_of(adapters))
        _engine_processes.add(os.getpid())
        self.engine = load_engine(settings, checkpoint)
        add_adapters(self.engine, settings, adapters)
        self._backend = LocalBackend(self.engine)
        self.service = Service(self.model, self._backend)
        self._adapters = Adapters(self.model, self.engine)
        self._updates = WeightUpdates(settings, checkpoint, self.engine)
        self._last_update: Future[None] | None = None
        self._changing, self._starting = threading.Lock(), threading.Lock()
        # The service needs an event loop, and the caller's thread may already run one, as a notebook's does.
        self._loop = loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_run, args=[loop], name="sameseed-loop", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self._stop.atexit = False

    @property
    def fingerprint(self) -> str:
        return derived(self.engine.fingerprint, self.model.adapter_of(None))

    def start(self, call: Call) -> None:
        call.future = self._on_the_loop(call.run, self.service, self._adapters)

    def load_adapter(self, name: str, location: str) -> None:
        self._change(partial(self._adapters.load, name, location))

    def unload_adapter(self, name: str) -> None:
        self._change(partial(self._adapters.unload, name))

    def update_weights(self, source: "str | os.PathLike[str] | Pairs") -> None:
        def change() -> None:
            # On the caller's thread, since a trainer's iterator may gather each tensor from other devices.
            update = self._updates.prepare(source)
            self._last_update = self._on_the_loop(
                self._backend.when_idle, partial(self._updates.apply, update)
            )
            result_of(self._last_update)

        self._change(change)

    def close(self) -> None:
        with self._starting:
            self._stop()
        self._thread.join()
        self.service.close()
        with self._changing:
            self._backend.close()
            del self._updates  # it keeps a copy of the tensors that it was given

    def _on_the_loop(self, run: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> Future[None]:
        refuse_a_forked_child()
        with self._starting:
            self._refuse_if_closed()
            return asyncio.run_coroutine_threadsafe(run(*arguments), self._loop)

    def _change(self, change: Callable[[], None]) -> None:
        refuse_a_forked_child()
        with self._changing:
            if self._last_update:  # it goes on after Ctrl-C, and this change must build on it
                with suppress(Exception):
                    self._last_update.result()
            self._refuse_if_closed()
            try:
                return change()
            except SetupError as error:
                refusal = str(error)
        raise SetupError(refusal)  # a notebook keeps the traceback, and the first one refers to the weights

    def _refuse_if_closed(self) -> None:
        if not self._stop.alive:
            raise RuntimeError(CLOSED)


def refuse_a_forked_child() -> None:
    """A fork has none of the threads of the engine or of torch, and would wait for them for ever."""
    if _engine_processes - {os.getpid()}:
        raise RuntimeError(
            "This process was forked from one that had loaded an LLM, and cannot run one. Start it with "
            'multiprocessing.get_context("spawn") and make the LLM there, or share one LLM among threads.'
        )


def _run(loop: asyncio.AbstractEventLoop) -> None:
    """Once the loop is stopped, the runner cancels its calls and closes it."""
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
