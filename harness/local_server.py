"""The real HTTP application on loopback, over an engine in this process, without Ray."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

from harness.servers import free_port, wait_for
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.served_adapters import add_adapters, digests_of, with_adapters
from sameseed.core.settings.configuration import make_settings
from sameseed.frontend.http import build_web_app
from sameseed.local_backend import LocalBackend
from sameseed.workers.startup import load_engine


@contextmanager
def serve_locally(model, *, wrap=lambda app: app, **settings):
    settings = make_settings(model=str(model), **settings)
    checkpoint = open_checkpoint(settings.model, weights=True)
    settings, adapters = with_adapters(settings, checkpoint)
    engine = load_engine(settings, checkpoint)
    add_adapters(engine, settings, adapters)
    with listening(
        wrap(build_web_app(settings, checkpoint, LocalBackend(engine), digests_of(adapters)))
    ) as url:
        yield SimpleNamespace(url=url, engine=engine)


@contextmanager
def listening(app, lifespan="off"):
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_config=None, lifespan=lifespan))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = server.force_exit = True
        thread.join()
