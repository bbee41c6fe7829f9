from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support.batches import run


@pytest.fixture(autouse=True)
def _in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def job(model):
    """Each reply is its prompt, and the template is `{text}` unless the flags say otherwise."""

    def job(source, output, echo=None, defaults=None, **flags):
        return run(
            model, source, output, echo, {"template": "{text}"} | flags, request_defaults=defaults or {}
        )

    return job


@pytest.fixture
def columns_from(job):
    """The columns of the Parquet output for an input with these contents."""

    def columns_from(contents, name="in.csv", **flags):
        Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        job(name, "out.parquet", **flags)
        return pq.read_table("out.parquet").to_pydict()

    return columns_from


@pytest.fixture
def json_columns_from(columns_from):
    return partial(columns_from, name="in.jsonl")
