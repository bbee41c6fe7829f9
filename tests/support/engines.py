"""Engines and requests for tests, and a record of the logits that each position saw."""

import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.messages import Request, Sampling
from sameseed.core.settings import Settings
from sameseed.frontend.bias import normalize
from sameseed.workers.engine import Engine
from sameseed.workers.startup import load_engine


def load(model, **settings):
    return load_engine(Settings(model=str(model), **settings), open_checkpoint(str(model), weights=True))


def resized(engine, **sizes):
    """An empty engine on the same weights."""
    return Engine(engine.decoder, engine.vocabulary, replace(engine.sizes, **sizes), engine.watermark)


def request(prompt, name="a", *, seed=0, max_tokens=12, ignore_eos=True, **fields):
    sampling = Sampling(**{key: fields.pop(key) for key in Sampling.__struct_fields__ if key in fields})
    return Request(
        id=name,
        prompt=tuple(prompt),
        seed=seed,
        max_tokens=max_tokens,
        ignore_eos=ignore_eos,
        sampling=sampling,
        **fields,
    )


def bias(engine, entries):
    return normalize(json.dumps(entries).encode(), engine.vocabulary.size)


def answer(output):
    """The part of an output that the promise covers."""
    return (
        output.tokens,
        output.logprobs,
        output.prompt_logprobs,
        output.finish,
        output.failure,
        output.watermarked,
    )


def record_logits(engine):
    """Returns logits[request id][position in the sequence], filled in as the engine steps."""
    logits, scheduler = defaultdict(dict), engine.scheduler
    commit = scheduler.commit

    def record_and_commit(results):
        for sequence, work in scheduler._in_sampler.items():
            # A row after a rejected draft is overwritten when its position really comes.
            sampled = range(work.positions.stop - 1, 1 << 30)[: len(work.restrictions)]
            for row, position in enumerate([*work.scored, *sampled], start=work.first_row):
                logits[sequence.request.id][position] = engine.runner.logits[row].clone()
        return commit(results)

    scheduler.commit = record_and_commit
    return logits


def assert_nothing_held(engine):
    stats = engine.stats()
    assert engine.idle
    assert (stats.waiting, stats.slots_used, stats.pages_used, stats.bias_rows_used) == (0, 0, 0, 0)
    assert not (states := engine.scheduler.caches.states) or states.pool.used == 0


@contextmanager
def held_steps(engine, after=0):
    """Another thread may take `after` more steps, and then waits until this context is left."""
    step, taken, released = engine.step, count(), threading.Event()

    def held():
        if next(taken) >= after:
            released.wait()
        return step()

    engine.step = held
    try:
        yield
    finally:
        del engine.step
        released.set()
