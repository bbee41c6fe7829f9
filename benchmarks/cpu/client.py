"""Runs a workload against any OpenAI-style completions route."""

import asyncio
import json
import statistics
import time

import aiohttp

from benchmarks.rounds import Figures
from benchmarks.workloads import BANNED, WORKLOADS, Workload


def measure(url: str, name: str, model: str, llama: bool = False) -> Figures:
    workload = WORKLOADS[name]
    bodies = [_body(workload, model, llama) for _ in range(workload.requests)]
    elapsed, waits, tokens = asyncio.run(_send_all(f"{url}/v1/completions", bodies, workload.clients))
    if tokens != workload.requests * workload.reply_tokens:
        raise RuntimeError(
            f"{name}: {url} gave {tokens} tokens, not {workload.requests * workload.reply_tokens}"
        )
    if workload.reply_tokens == 1:
        return {f"{name}, ms": 1000 * statistics.median(waits)}
    return {f"{name}, tokens/s": tokens / elapsed}


def _body(workload: Workload, model: str, llama: bool) -> bytes:
    body = workload.sampling | {
        "model": model,
        "prompt": workload.prompt(),
        "max_tokens": workload.reply_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if workload.bans:  # llama.cpp gets pairs, because it takes seconds to parse a large object
        body["logit_bias"] = [[token, False] for token in BANNED] if llama else dict.fromkeys(BANNED, -100)
    if llama and "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
        body["repeat_last_n"] = workload.prompt_tokens + workload.reply_tokens
    return json.dumps(body).encode()


async def _send_all(url: str, bodies: list[bytes], clients: int) -> tuple[float, list[float], int]:
    """The total seconds, each request's seconds to its first event, and the tokens generated."""
    queue, waits, tokens = list(bodies), [], []

    async def client(session: aiohttp.ClientSession) -> None:
        while queue:
            wait, count = await _stream(session, url, queue.pop())
            waits.append(wait)
            tokens.append(count)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        start = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(clients)))
        return time.perf_counter() - start, waits, sum(tokens)


async def _stream(session: aiohttp.ClientSession, url: str, body: bytes) -> tuple[float, int]:
    start, wait, tokens = time.perf_counter(), 0.0, 0
    async with session.post(url, data=body, headers={"content-type": "application/json"}) as reply:
        if reply.status != 200:
            raise RuntimeError(f"{url} answered {reply.status}: {(await reply.text())[:200]}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                wait = wait or time.perf_counter() - start
                usage = json.loads(line.removeprefix(b"data: ")).get("usage")
                tokens = usage["completion_tokens"] if usage else tokens
    return wait, tokens
