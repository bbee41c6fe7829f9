"""Batch jobs on a table, answered by a real engine."""

import asyncio
import json
from functools import partial

import pandas as pd
import pytest

from sameseed.frontend.batch.feeder import Feeder
from sameseed.frontend.planning.model import ServedModel
from sameseed.frontend.service.service import Service
from sameseed.local_backend import LocalBackend
from tests.support.batches import results, run
from tests.support.models import closed

TEXTS = [f"{number} cats" for number in range(6)]


@pytest.fixture
def job(settings, local_server, tmp_path):
    def on_the_engine(lines, tally, job_settings, checkpoint, _adapters, _report):
        service = Service(ServedModel(job_settings, checkpoint), LocalBackend(local_server.engine))
        feeder = Feeder(service.answer, tally.add)
        feeder.resize(len(TEXTS))
        asyncio.run(feeder.feed(lines))

    def job(name, defaults, **flags):
        defaults = {"seed": 7, "max_tokens": 8} | defaults
        run(
            settings["model"],
            tmp_path / "in.csv",
            tmp_path / name,
            on_the_engine,
            flags,
            request_defaults=defaults,
        )
        return tmp_path / name

    pd.DataFrame({"text": TEXTS}).to_csv(tmp_path / "in.csv", index=False)
    return job


def test_a_row_gets_the_reply_of_the_same_request_alone(job, llm):
    alone = {"seed": 7, "max_tokens": 8, "watermarking": False}
    prompts = pd.read_parquet(job("prompts.parquet", {}, prompt_template="Of {text}:"))
    assert list(prompts["reply"]) == [llm.generate(f"Of {text}:", **alone)[0].text for text in TEXTS]
    chats = pd.read_parquet(job("chats.parquet", {}, template="Of {text}"))
    ask = partial(llm.chat, **alone)
    assert list(chats["reply"]) == [
        ask([{"role": "user", "content": f"Of {text}"}])[0].text for text in TEXTS
    ]


def test_reasoning_and_a_schemas_fields_get_columns(job):
    defaults = {
        "structured_outputs": {"json": closed(urgent={"type": "boolean"})},
        "chat_template_kwargs": {"enable_thinking": True},
        "reasoning_max_tokens": 5,
        "max_tokens": 60,
    }
    found = pd.read_parquet(job("out.parquet", defaults, template="{text}"))
    assert list(found["urgent"]) == [json.loads(reply)["urgent"] for reply in found["reply"]]
    assert found["reasoning"].str.len().min() > 0
    assert set(zip(found["seed"], found["finish_reason"], strict=True)) == {(7, "stop")}


def test_rows_that_run_together_compute_the_templates_beginning_once(job, tokenizer):
    beginning = "Label this ticket. " * 10
    found = results(job("out.jsonl", {}, prompt_template=beginning + "{text}"))
    usages = [each["response"]["body"]["usage"] for each in found.values()]
    cached = sorted(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    in_whole_pages = len(tokenizer.encode(beginning.rstrip())) // 16 * 16
    assert sum(cached) >= in_whole_pages * (len(TEXTS) - 1) > 0
