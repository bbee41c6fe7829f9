"""Real ingresses and engine replicas in one event loop. Only Serve's handle and Ray's store are stand-ins."""

import asyncio
import pickle
import time
from types import SimpleNamespace
from unittest.mock import Mock

import httpx2
from ray.exceptions import RayActorError

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.served_adapters import with_adapters
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments import app, launches, ray_private
from sameseed.deployments.client import cluster_backend
from sameseed.deployments.client.cluster_control import ClusterControl
from sameseed.deployments.engine import engine_replica
from sameseed.frontend.http import build_web_app
from sameseed.workers import startup
from tests.deployments.scripted import Handle

STEPS_BEFORE_A_STALL = 3


class KeyValues:
    def __init__(self):
        self.values, self.reads = {}, 0

    def _internal_kv_put(self, key, value, overwrite=True, *, namespace):
        value = bytearray(value.encode() if isinstance(value, str) else value)
        if overwrite:
            self.values[namespace, key] = value
        return self.values.setdefault((namespace, key), value) is not value

    def _internal_kv_get(self, key, *, namespace):
        self.reads += 1
        value = self.values.get((namespace, key))
        return None if value is None else bytes(value)

    def _internal_kv_list(self, prefix, *, namespace):
        return [
            key.encode() for space, key in list(self.values) if space == namespace and key.startswith(prefix)
        ]

    def _internal_kv_del(self, key, *, del_by_prefix, namespace):
        for each in self._internal_kv_list(key, namespace=namespace) if del_by_prefix else [key.encode()]:
            self.values.pop((namespace, each.decode()), None)


def replace_ray(monkeypatch):
    monkeypatch.setattr(ray_private, "internal_kv", store := KeyValues())
    monkeypatch.setattr("ray.serve.get_replica_context", lambda: SimpleNamespace(app_name="app"))
    monkeypatch.setattr(engine_replica, "prepare_process", Mock())
    monkeypatch.setattr(engine_replica, "EngineMetrics", Mock)
    monkeypatch.setattr(engine_replica, "_quit", Mock())
    monkeypatch.setattr(engine_replica, "ADMISSION_SECONDS", 0.05)
    monkeypatch.setattr(cluster_backend, "CallerMetrics", Mock)
    monkeypatch.setattr(startup, "check_briefly", Mock())  # it takes most of a start
    return store


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Replica:
    """After `stall`, its engine takes a few more steps, and then only empty ones until `go_on`."""

    reachable = True

    def __init__(self, real):
        self.real, self.engine = real, real._engine
        self.is_frozen = self.is_dead = False
        self.steps = self.tokens_sent = 0
        self._last_step = None
        self._step, self.engine.step = self.engine.step, self._counted_step
        self._calls = set()

    @property
    def open_calls(self):
        return len(self.real._calls)

    @property
    def has_stalled(self):
        return self.steps == self._last_step and self.tokens_sent > 0

    def stall(self):
        self._last_step, self.tokens_sent = self.steps + STEPS_BEFORE_A_STALL, 0

    def go_on(self):
        self._last_step = None

    def _counted_step(self):
        if self.steps == self._last_step:
            time.sleep(0.002)
            return []
        self.steps += 1
        return self._step()

    async def generate(self, submission):
        """As under Serve, the call runs whether or not anyone reads it."""
        messages = asyncio.Queue()

        async def pump():
            async for message in self.real.generate(submission):
                messages.put_nowait([pickle.loads(pickle.dumps(message))])

        self._calls.add(call := asyncio.create_task(pump()))
        call.add_done_callback(lambda _: messages.put_nowait(None))
        while boxed := await messages.get():
            batches = getattr(boxed[0], "batches", [])
            self.tokens_sent += sum(len(output.tokens) for batch in batches for output in batch)
            yield boxed[0]
        if call.cancelled():
            raise RayActorError
        call.result()

    async def obey(self, *arguments):
        await until(lambda: self.is_dead or not self.is_frozen)
        if self.is_dead:
            raise RayActorError
        self._calls.add(call := asyncio.create_task(self.real.obey(*pickle.loads(pickle.dumps(arguments)))))
        await asyncio.wait([call])
        return await self.fail() if call.cancelled() else call.result()

    async def kill(self):
        self.is_dead, self.reachable = True, False
        tasks = [*self._calls, self.real._watcher, *([self.real._following] if self.real._changes else [])]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self.real._thread.call(self.go_on)

    async def fail(self):
        raise RayActorError


class Cluster:
    def __init__(self, model, config=None, **settings):
        settings = make_settings(model=str(model), threads=1, **settings)
        self._checkpoint = open_checkpoint(settings.model)
        settings, adapters = with_adapters(settings, self._checkpoint)
        self.settings, self.built = app.resolve(settings, self._checkpoint), launches.begin(adapters, config)
        self.first = launches.join(self.built, settings)
        self.replicas = []

    async def add_replica(self):
        real = object.__new__(engine_replica.EngineReplica)
        await real.__init__(self.settings, self.built, behind_ingress=False)
        self.replicas.append(Replica(real))
        return self.replicas[-1]

    def add_ingress(self):
        handle = Handle(self.replicas)
        backend = cluster_backend.ClusterBackend(self.settings, handle, Handle([]), self.first.launch)
        control = ClusterControl(self.settings, self.first, handle, backend)
        control = control if self.settings.admin_routes else None
        web_app = build_web_app(self.settings, self._checkpoint, backend, self.first.digests, control)
        return httpx2.AsyncClient(transport=httpx2.ASGITransport(web_app), base_url="http://in-process")

    async def close(self):
        for replica in self.replicas:
            await replica.kill()
        assert not engine_replica._quit.called
