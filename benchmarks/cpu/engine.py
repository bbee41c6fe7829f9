"""The engine without HTTP or Ray: the workloads, watermarking, speculation, and a step's overhead."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks.rounds import Figures, Readings, alternate, medians, seconds
from benchmarks.workloads import BANNED, WORKLOADS, Workload
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.messages import Request, Sampling
from sameseed.core.settings.configuration import make_settings
from sameseed.frontend.bias import normalize
from sameseed.kernels.interface import KernelCalls, Kernels
from sameseed.kernels.operands import Watermark
from sameseed.workers.engine import Engine
from sameseed.workers.startup import load_engine

PASSAGE = (
    "The harbour town woke slowly. Fishermen mended their nets on the quay while the baker carried trays of"
    " bread to the market. At nine the ferry arrived from the islands, bringing letters, two goats and a"
    " piano that nobody had ordered. The harbour master wrote it all down in his ledger, as he had done"
    " every morning for thirty years, and then went home to feed his cat."
)
TASKS = {
    "repeat a passage": f"Repeat this text exactly, word for word:\n\n{PASSAGE}",
    "edit a passage": f"Rewrite this text exactly, but change the word cat to dog:\n\n{PASSAGE}",
    "explain": "Explain why the sky is blue.",
    "tell a story": "Write a short story about a lighthouse keeper.",
}


def load(model: str, **settings: object) -> Engine:
    engine = load_engine(make_settings(model=model, **settings), open_checkpoint(model, weights=True))
    engine.runner.claim_memory()
    return engine


def variant(engine: Engine, watermark: Watermark | None = None, **sizes: int) -> Engine:
    other = Engine(engine.decoder, engine.vocabulary, replace(engine.sizes, **sizes), watermark)
    other.runner.claim_memory()
    return other


def run_workload(engine: Engine, name: str) -> Figures:
    workload = WORKLOADS[name]
    waves = [wave_of(engine, workload) for _ in range(workload.requests // workload.clients)]
    times = [seconds(partial(engine.complete, wave)) for wave in waves]
    if workload.reply_tokens == 1:
        return {f"{name}, ms": 1000 * statistics.median(times)}
    return {f"{name}, tokens/s": workload.requests * workload.reply_tokens / sum(times)}


def run_workloads(engine: Engine, names: list[str]) -> Figures:
    return {figure: value for name in names for figure, value in run_workload(engine, name).items()}


def wave_of(engine: Engine, workload: Workload) -> list[Request]:
    """One request from each of the workload's clients."""
    bans = json.dumps(dict.fromkeys(BANNED, -100) if workload.bans else {}).encode()
    request = partial(
        Request,
        max_tokens=workload.reply_tokens,
        ignore_eos=True,
        sampling=Sampling(**workload.sampling, watermarking=engine.watermark is not None),
        bias=normalize(bans, engine.vocabulary.size),
    )
    return [request(id=str(n), seed=n, prompt=tuple(workload.prompt())) for n in range(workload.clients)]


def watermarking(engine: Engine, rounds: int) -> dict[str, Figures]:
    mark = Watermark((2**63 + 1, 2**62 + 1), round(0.1 * 2**32), 4, False, 8192, False)
    engines = {"unmarked": variant(engine), "marked": variant(engine, mark)}
    return in_lockstep(engines, {"batch": partial(wave_of, workload=WORKLOADS["batch"])}, rounds)


def speculation(engine: Engine, model: str, rounds: int) -> dict[str, Figures]:
    tokenizer = open_checkpoint(model).load_tokenizer()

    def ask(text: str, _: Engine) -> list[Request]:
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        return [
            Request(id="0", prompt=tuple(prompt), seed=0, max_tokens=128, sampling=Sampling(temperature=0))
        ]

    engines = {f"speculate {count}": variant(engine, speculate=count, prefix_cache=False) for count in (0, 5)}
    return in_lockstep(engines, {task: partial(ask, text) for task, text in TASKS.items()}, rounds)


def in_lockstep(
    engines: dict[str, Engine], tasks: Mapping[str, Callable[[Engine], list[Request]]], rounds: int
) -> dict[str, Figures]:
    """Interleave the engines' steps, since the machine drifts by more than a few per cent between runs."""
    readings: Readings = {name: defaultdict(list) for name in engines}
    for _, task in product(range(rounds), tasks):
        for engine in engines.values():
            for request in tasks[task](engine):
                engine.submit(engine.prepare(request))
        tokens, spent = dict.fromkeys(engines, 0), dict.fromkeys(engines, 0.0)
        while busy := [name for name, engine in engines.items() if not engine.idle]:
            name, start = min(busy, key=tokens.__getitem__), time.perf_counter()
            tokens[name] += sum(len(output.tokens) for output in engines[name].step())
            spent[name] += time.perf_counter() - start
        for name in engines:
            readings[name][f"{task}, tokens/s"].append(tokens[name] / spent[name])
    return medians(readings)


def overhead(engine: Engine, rounds: int) -> dict[str, Figures]:
    """The time that a decode step spends outside its kernels."""

    def run(sequences: int) -> Figures:
        clock = _KernelClock(engine.decoder.kernels)
        sizes = replace(engine.sizes, slots=sequences, graphs=(sequences,))
        timed = Engine(replace(engine.decoder, kernels=clock), engine.vocabulary, sizes)
        for n in range(sequences):
            timed.submit(
                timed.prepare(Request(id=str(n), prompt=(n,), seed=n, max_tokens=8, ignore_eos=True))
            )
        timed.step()
        outside = statistics.median(seconds(timed.step) - sum(clock.latest[-2:]) for _ in range(5))
        return {"a step, µs": outside * 1e6, "a sequence, µs": outside * 1e6 / sequences}

    return alternate({f"{count} sequences": partial(run, count) for count in (16, 48, 160)}, rounds)


class _KernelClock:
    """Times each replay. A step has two: the forward pass and the sampler."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self.latest = kernels, list[float]()

    def __getattr__(self, name: str) -> object:
        return getattr(self._kernels, name)

    def capture(self, step: KernelCalls) -> KernelCalls:
        replay = self._kernels.capture(step)

        def timed() -> None:
            self.latest.append(seconds(replay))

        return timed
