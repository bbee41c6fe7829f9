"""Batch jobs whose requests are answered here, so that the files can be tested without a cluster."""

import asyncio
import json
from dataclasses import dataclass, field

import fsspec
import pytest

from sameseed.core.errors import RequestError
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments.batch.job import run_batch
from sameseed.frontend.batch.feeder import Feeder
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.dialects.base import error_body
from sameseed.frontend.service.service import BufferedResponse


class Cut(BaseException):
    """Ends a job as an interruption does."""


@dataclass
class Echo:
    """Replies with the prompt and the request, or with the status that `statuses` has for its prompt."""

    statuses: dict = field(default_factory=dict)
    cut_after: int | None = None
    prompts: list = field(default_factory=list)
    fingerprint: str = "fp_echo"

    async def answer(self, url, body):
        request = json.loads(body)
        if len(self.prompts) == self.cut_after:
            raise Cut
        prompt = request["messages"][-1]["content"] if "messages" in request else request.get("prompt")
        self.prompts.append(prompt)
        status = self.statuses.get(str(prompt), 200)
        reply = {"url": url, "request": request, "usage": {"prompt_tokens": 1, "completion_tokens": 2}}
        reply["choices"] = [{"text": prompt, "finish_reason": "stop", "seed": request.get("seed", 7)}]
        reply["system_fingerprint"] = self.fingerprint
        reply = reply if status == 200 else error_body(RequestError("It went wrong.", status=status))
        return BufferedResponse(status, json.dumps(reply).encode(), "id", {})

    def __call__(self, lines, tally, *_):
        tally.warn_if_new(self.fingerprint)
        feeder = Feeder(self.answer, tally.add)
        feeder.resize(4)
        asyncio.run(feeder.feed(lines))


def run(model, source, output, echo=None, flags=None, **settings):
    settings = make_settings(model=str(model), **settings)
    return run_batch(str(source), str(output), settings, print, echo or Echo(), InputOptions(**flags or {}))


def cut_short(*arguments, **settings):
    with pytest.raises(BaseExceptionGroup) as raised:
        run(*arguments, **settings)
    assert raised.group_contains(Cut)


def jsonl(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def results(output):
    """By custom_id, of which each must be there once."""
    with fsspec.open(str(output)) as file:
        lines = [json.loads(line) for line in file.read().decode().splitlines()]
    by_id = {line["custom_id"]: line for line in lines}
    assert len(by_id) == len(lines)
    return by_id
