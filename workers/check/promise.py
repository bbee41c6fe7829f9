"""One request, one answer: the same requests on engines that schedule them in every way there is."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from sameseed.core.messages import Output, Request, Sampling
from sameseed.core.tokens.packing import pack_bias
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.kernels.operands import PAGE_TOKENS, Watermark, pages_for
from sameseed.workers.check.finding import Finding
from sameseed.workers.engine import Engine
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.scheduling.sizes import Sizes

FEWEST_PROMPT_TOKENS = 2 * PAGE_TOKENS  # with fewer, nothing would be cached or preempted

EVERY_SETTING = Sampling(
    temperature=0.8,
    top_k=40,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.2,
    frequency_penalty=0.3,
    presence_penalty=0.2,
)


class Promise:
    """Runs each request alone. Every other way to run them must then give the same tokens and logprobs."""

    def __init__(
        self, decoder: Decoder, vocabulary: Vocabulary, watermark: Watermark | None, requests: list[Request]
    ) -> None:
        self._decoder, self._vocabulary, self._watermark = decoder, vocabulary, watermark
        self._requests = requests
        lengths = [len(request.prompt) + request.max_tokens for request in requests]
        self._sizes = Sizes(
            context=max(lengths),
            slots=len(requests),
            pages=sum(map(pages_for, lengths)) + len(requests),
            step_tokens=sum(lengths),
            prefix_cache=False,
        )
        self._expected = self._engine(slots=1).complete(requests)

    def all_findings(self) -> Iterator[Finding]:
        yield self.alone()
        yield self.in_a_batch()
        yield self.chunked()
        yield self.from_the_prefix_cache()
        yield self.preempted()
        yield self.continued()
        yield self.from_graphs()
        yield self.overlapped()
        yield self.with_speculation()

    def alone(self) -> Finding:
        failures = [output.failure.message for output in self._expected if output.failure]
        tokens = sum(len(output.tokens) for output in self._expected)
        detail = failures[0] if failures else f"{len(self._requests)} requests, {tokens} tokens"
        return Finding("each request", "gets a reply alone", not failures, detail)

    def in_a_batch(self) -> Finding:
        return self._compare("in a batch", self._engine().complete(self._requests[::-1])[::-1])

    def chunked(self) -> Finding:
        chunk = min(self._sizes.context // 3 + 1, 37)
        outputs = self._engine(step_tokens=chunk).complete(self._requests)
        return self._compare(f"in chunks of {chunk} tokens", outputs)

    def from_the_prefix_cache(self) -> Finding:
        engine = self._engine(prefix_cache=True)
        engine.complete([structs.replace(request, max_tokens=1) for request in self._requests])
        outputs = engine.complete(self._requests)
        cached = sum(output.cached_tokens for output in outputs)
        return self._compare("from the prefix cache", outputs, tokens_cached=cached)

    def preempted(self) -> Finding:
        # The pool has one page to spare after the first two prompts, and both are about to need another.
        pages = sum(pages_for(len(request.prompt)) for request in self._requests[:2]) + 1
        engine = self._engine(pages=max(pages, pages_for(self._sizes.context)))
        outputs = engine.complete(self._requests)
        return self._compare("when preempted", outputs, preemptions=engine.stats().preemptions)

    def continued(self) -> Finding:
        cut = [structs.replace(request, max_tokens=request.max_tokens // 2) for request in self._requests]
        engine = self._engine()
        outputs = engine.complete(cut)
        rest = [
            structs.replace(request, reply=tuple(output.tokens))
            for request, output in zip(self._requests, outputs, strict=True)
        ]
        for output, later in zip(outputs, engine.complete(rest), strict=True):
            output.extend(later)
        return self._compare("when cut and continued", outputs)

    def from_graphs(self) -> Finding:
        engine = self._engine(graphs=(len(self._requests) + 1, self._sizes.step_tokens))
        return self._compare("from padded graphs", engine.complete(self._requests))

    def overlapped(self) -> Finding:
        engine = self._engine(overlap=True, step_tokens=self._sizes.context // 2, graphs=(2, 8))
        return self._compare("with overlapped steps", engine.complete(self._requests))

    def with_speculation(self) -> Finding:
        engine = self._engine(speculate=3, cheap_tokens=16, graphs=(4, 16))
        outputs = engine.complete(self._requests)
        accepted = sum(output.accepted_drafts for output in outputs)
        return self._compare("with speculation", outputs, drafts_accepted=accepted)

    def _engine(self, **sizes: Any) -> Engine:
        return Engine(self._decoder, self._vocabulary, replace(self._sizes, **sizes), self._watermark)

    def _compare(self, way: str, outputs: list[Output], **evidence: int) -> Finding:
        """`evidence` counts the events under test, such as preemptions. A count of 0 fails the check."""
        differing = [
            output.id
            for output, expected in zip(outputs, self._expected, strict=True)
            if _promised(output) != _promised(expected)
        ]
        counts = ", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in evidence.items())
        detail = f"these differ: {', '.join(differing)}" if differing else counts
        return Finding("each reply", f"is the same {way}", not differing and all(evidence.values()), detail)


def _promised(output: Output) -> tuple[object, ...]:
    return output.tokens, output.logprobs, output.prompt_logprobs, output.finish, output.watermarked


def mixed_requests(
    vocabulary: Vocabulary, prompt_tokens: int, reply_tokens: int, marked: bool
) -> list[Request]:
    """Requests that between them use every kernel. The first two prompts end just short of a page's end."""
    pick = random.Random(0)
    ordinary = [token for token in range(min(vocabulary.size, 5000)) if token not in vocabulary.special]
    favourite = pick.choice(ordinary)
    whole_pages = prompt_tokens - prompt_tokens % PAGE_TOKENS or prompt_tokens

    def request(name: str, length: int, ending: tuple[int, ...] = (), **fields: Any) -> Request:
        prompt = (*pick.choices(ordinary, k=max(length, 1)), *ending)
        seed = pick.getrandbits(64)
        return Request(
            id=name, prompt=prompt, seed=seed, max_tokens=reply_tokens, ignore_eos=True, logprobs=2, **fields
        )

    def bias(value: float) -> Any:
        named = np.arange(vocabulary.size) == favourite
        values = np.full(vocabulary.size, value, np.float32)
        return pack_bias(np.zeros_like(named), named, values, "logit_bias")

    short = min(prompt_tokens, PAGE_TOKENS)
    return [
        request("greedy", whole_pages - 1, sampling=Sampling(temperature=0)),
        request(
            "truncated",
            short - 1,
            sampling=structs.replace(EVERY_SETTING, watermarking=marked),
            bias=bias(2),
            processed_logprobs=True,
        ),
        request("scored", short // 3, sampling=Sampling(watermarking=marked), prompt_logprobs=1),
        # The bias makes its reply repeat the prompt's last token, so that any model accepts drafts.
        request("repetitive", 1, (favourite,) * (short // 4), bias=bias(100)),
    ]
