"""Graphs and overlapped steps under random traffic, against each request run alone without either."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import torch
from msgspec import structs

from benchmarks.gpu.scale import Scale
from benchmarks.gpu.tables import print_findings
from harness.synthetic import WATERMARK, vocabulary_of
from harness.traffic import run_traffic
from sameseed.core.messages import Output, Request, Sampling
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.interface import Kernels
from sameseed.kernels.operands import pages_for
from sameseed.workers.check.finding import Finding
from sameseed.workers.check.promise import mixed_requests
from sameseed.workers.engine import Engine
from sameseed.workers.running.sizing import buckets
from sameseed.workers.scheduling.sizes import Sizes

GRAMMAR = '%llguidance {"no_forcing": true}\nstart: /([1-4]{1,3} )+/'


def replay_under_stress(kernels: Kernels, scale: Scale) -> None:
    print_findings(_findings(kernels, scale))


def _findings(kernels: Kernels, scale: Scale) -> Iterator[Finding]:
    decoder, vocabulary, pick = scale.decoder(kernels, layers=4), vocabulary_of(scale.vocabulary), Random(0)
    requests = [_request(pick, str(n), vocabulary, scale) for n in range(2 * scale.sequences)]
    context = scale.context + _longest_reply(scale)
    alone = Sizes(context=context, slots=1, pages=pages_for(context), step_tokens=context, prefix_cache=False)
    expected = Engine(decoder, vocabulary, alone, WATERMARK).complete(requests)

    graphs = buckets(scale.context)
    roomy = replace(alone, slots=2 * scale.sequences, pages=alone.pages * scale.sequences, graphs=graphs)
    ways = {
        "overlapped": replace(roomy, overlap=True),
        "overlapped, with few pages": replace(roomy, overlap=True, pages=alone.pages, prefix_cache=True),
        "with speculation": replace(roomy, speculate=3, cheap_tokens=128, prefix_cache=True),
    }
    for way, sizes in ways.items():
        engine = Engine(decoder, vocabulary, sizes, WATERMARK)
        if kernels.device.type == "cuda":
            engine.runner.warm_up()
        with _busy_neighbour(kernels.device):
            outputs = run_traffic(pick, engine, requests, rate=0.8)
        wrong = [
            whole.id for whole in expected if whole.id in outputs and not _agrees(outputs[whole.id], whole)
        ]
        stats = engine.stats()
        counts = f"{stats.reply_tokens} tokens, {stats.steps} steps, {stats.preemptions} preemptions"
        detail = f"these differ: {', '.join(wrong)}" if wrong else counts
        yield Finding(
            f"each of {len(outputs)} replies", f"is the same {way}", bool(outputs) and not wrong, detail
        )
        if sizes.pages < roomy.pages:
            yield Finding("having few pages", "preempts some replies", stats.preemptions > 0, counts)


def _longest_reply(scale: Scale) -> int:
    """Only a reply that outgrows its spare KV page can be preempted."""
    return 3 * scale.reply


def _request(pick: Random, name: str, vocabulary: Vocabulary, scale: Scale) -> Request:
    longest = round(scale.context ** pick.random())
    reply = pick.randint(1, _longest_reply(scale))
    request = pick.choice(mixed_requests(vocabulary, longest, reply, marked=True))
    changes = pick.choice(
        [
            {},
            {"sampling": Sampling(top_p=0.9)},
            {"bad_words": ("1 2",)},
            {"stop": ("7 ",), "min_tokens": 1},
            {"grammar": GRAMMAR},
        ]
    )
    return structs.replace(request, id=name, seed=pick.getrandbits(64), **changes)


def _agrees(output: Output, whole: Output) -> bool:
    """A cancelled reply must be the start of the whole one."""
    length = len(whole.tokens if output.last else output.tokens)
    expected = whole.tokens[:length], whole.logprobs[:length], whole.prompt_logprobs, None
    return (output.tokens, output.logprobs, output.prompt_logprobs, output.failure) == expected


@contextmanager
def _busy_neighbour(device: torch.device) -> Iterator[None]:
    """Matmuls on another stream shift the timing of every kernel, which brings out races."""
    finished = threading.Event()

    def multiply() -> None:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            matrix = torch.randn(2048, 2048, device=device, dtype=torch.bfloat16)
            while not finished.is_set():
                for _ in range(20):
                    matrix @ matrix
                stream.synchronize()

    neighbour = threading.Thread(target=multiply if device.type == "cuda" else None)
    neighbour.start()
    try:
        yield
    finally:
        finished.set()
        neighbour.join()
