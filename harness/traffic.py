"""Drives an engine as a server would."""

from random import Random

from sameseed.core.messages import Output, Request
from sameseed.workers.engine import Engine


def run_traffic(
    pick: Random, engine: Engine, requests: list[Request], rate: float = 0.4
) -> dict[str, Output]:
    """Requests arrive at random steps, and some are cancelled. Returns all that each was given."""
    arriving, live, outputs = list(requests), set(), dict[str, Output]()
    while arriving or not engine.idle:
        while arriving and pick.random() < rate:
            live.add(arriving[-1].id)
            engine.submit(engine.prepare(arriving.pop()))
        if live and pick.random() < 0.02:
            leaving = pick.choice(sorted(live))
            live.remove(leaving)
            engine.cancel(leaving)
        for output in engine.step():
            assert output.id in live
            if outputs.setdefault(output.id, output) is not output:
                outputs[output.id].extend(output)
            if output.last:
                live.remove(output.id)
    assert not live
    return outputs
