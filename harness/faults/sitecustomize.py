"""Makes a server's engines misbehave on request. Python imports it at start-up if its folder is on the path.

A request's `cache_salt`, which cannot change its reply, reads `FAULT NAME`. Its replica appends its process
id to the file NAME in the folder ENGINE_FAULTS, and then:

- `slow` makes every step take a while;
- `held` also withholds all but the request's first few tokens until the file `NAME.release` exists;
- `late` withholds every token until then while steps go on, as in a long prefill;
- `raise` and `hang` do that on the fifth step, on the first replica only;
- `poison` raises on the first step, on every replica.

An engine that loads while the file `other-fingerprint` exists reports another fingerprint.
"""

import importlib.machinery
import os
import sys
import threading
import time
from pathlib import Path

STEP_SECONDS = 0.02
TOKENS_BEFORE_HOLD = 8


class Fault:
    def __init__(self, salt):
        self.kind, _, name = (salt or "").partition(" ")
        self.steps = self.tokens = 0
        self.withheld = []
        if name:
            self.file = Path(os.environ["ENGINE_FAULTS"], name)
            self.first_replica = not self.file.exists()
            with self.file.open("a") as replicas:
                print(os.getpid(), file=replicas)

    def before_step(self):
        self.steps += 1
        fifth = self.kind in ("raise", "hang") and self.steps == 5 and self.first_replica
        if self.kind == "poison" or (fifth and self.kind == "raise"):
            raise RuntimeError("a fault made by the tests")
        if fifth:
            threading.Event().wait()

    def let_through(self):
        limit = {"held": TOKENS_BEFORE_HOLD, "late": 0}.get(self.kind)
        free = limit is None or self.file.with_suffix(".release").exists()
        count = len(self.withheld) if free else max(0, limit - self.tokens)
        outputs, self.withheld = self.withheld[:count], self.withheld[count:]
        self.tokens += len(outputs)
        return outputs


class FaultyEngine:
    def __init__(self, engine):
        self._engine = engine
        self._faults = {}
        other = Path(os.environ["ENGINE_FAULTS"], "other-fingerprint").exists()
        self._suffix = "-other" if other else ""

    def __getattr__(self, name):
        return getattr(self._engine, name)

    @property
    def fingerprint(self):
        return self._engine.fingerprint + self._suffix

    @property
    def idle(self):
        return not self._faults

    def submit(self, sequence):
        self._faults[sequence.request.id] = Fault(sequence.request.cache_salt)
        self._engine.submit(sequence)

    def cancel(self, name):
        if not any(output.last for output in self._faults.pop(name).withheld):
            self._engine.cancel(name)

    def step(self):
        for fault in self._faults.values():
            fault.before_step()
        if any(fault.kind for fault in self._faults.values()):
            time.sleep(STEP_SECONDS)
        for output in [] if self._engine.idle else self._engine.step():
            self._faults[output.id].withheld.append(output)
        outputs = [output for fault in self._faults.values() for output in fault.let_through()]
        for output in outputs:
            if output.last:
                del self._faults[output.id]
        return outputs


class WrapLoadEngine:
    """An import hook, so that only a process that loads an engine pays for importing it."""

    def find_spec(self, name, path, target=None):
        if name != "sameseed.workers.startup":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            load = module.load_engine
            module.load_engine = lambda *arguments: FaultyEngine(load(*arguments))

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, WrapLoadEngine())
