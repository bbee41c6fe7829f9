"""Files that the release wrote or read still open, and the names that it documented still exist."""

import json
import os
import pkgutil
import re
import shutil
import subprocess
from collections import Counter

import pytest

import sameseed
from harness.servers import COMMAND, START_SECONDS
from tests.released.doors import DOORS
from tests.released.record import FILES, NAMES, RELEASED, SERVE_CONFIG, assert_released

pytestmark = pytest.mark.released

BATCH_FLAGS = "--model qwen3 --device cpu --threads 1 --kv-cache-tokens 2048 --speculate 3"
WATERMARK_FLAGS = "--watermark-key-file watermark.key --watermark-algorithm dual_key_gumbel"


@pytest.fixture
def folder(tmp_path, models, key_file):
    """A copy of the stored files, beside the model and the key that they name."""
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)
    shutil.copytree(models / "qwen3", tmp_path / "qwen3")
    shutil.copy(key_file, tmp_path)
    return tmp_path


def run(arguments, folder=None, text=None):
    return completed(arguments, folder, text).stdout


def completed(arguments, folder, text=None):
    done = subprocess.run(
        [*COMMAND, *arguments.split()],
        cwd=folder,
        env=os.environ | {"COLUMNS": "200"},  # or --help cuts long flags short
        input=text,
        capture_output=True,
        text=True,
        timeout=START_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    return done


def assert_released_results(requests, results):
    """Each line's `custom_id` is its route and the name of its case."""
    asked, answered = (
        [json.loads(line) for line in file.read_bytes().splitlines()] for file in (requests, results)
    )
    assert sorted(line["custom_id"] for line in answered) == sorted(line["custom_id"] for line in asked)
    for line in answered:
        path, name = line["custom_id"].split()
        assert_released(name, DOORS[path].read([line["response"]["body"]]))


def test_a_batch_that_the_release_began_is_finished_with_the_released_replies(folder):
    results = folder / "results.jsonl"
    *finished, torn = results.read_bytes().splitlines(keepends=True)
    assert not torn.endswith(b"\n")
    done = completed(f"batch requests.jsonl results.jsonl {BATCH_FLAGS} {WATERMARK_FLAGS}", folder)
    assert results.read_bytes().startswith(b"".join(finished))
    assert_released_results(folder / "requests.jsonl", results)

    # The release had another fingerprint for these settings, and a resume must say so.
    (old, old_lines), (new, new_lines) = Counter(re.findall(r"fp_\w{12}", results.read_text())).items()
    assert f"system_fingerprint {new}, but earlier results have {old} ({old_lines} lines)" in done.stderr
    assert f"{old} ({old_lines} lines) and {new} ({new_lines} lines)" in done.stdout


def test_the_parts_that_the_release_left_in_an_object_store_are_joined(folder):
    store = folder / "store"
    parts = [part.read_bytes() for part in (store / "results.jsonl.parts").iterdir()]
    # Behind fsspec's `dir://`, a folder is treated as an object store.
    run(
        f"batch store/requests.jsonl dir://results.jsonl::file://{store} {BATCH_FLAGS} {WATERMARK_FLAGS}",
        folder,
    )
    assert sorted((store / "results.jsonl").read_bytes().splitlines()) == sorted(b"".join(parts).splitlines())
    assert_released_results(store / "requests.jsonl", store / "results.jsonl")


def test_a_file_with_every_released_setting_opens_and_finds_the_released_watermark(folder):
    (marked,) = RELEASED["qwen3/generate/marked/dual_key_gumbel"]
    found = json.loads(run("detect - --config settings.yaml", folder, json.dumps(marked["ids"])))
    score = {"score": round(found["score"], 6), "tokens": found["num_scored_tokens"]}
    assert_released("qwen3/detect/dual_key_gumbel", [score])


def test_a_released_serve_config_builds(models):
    from ray.serve import Application
    from ray.serve.schema import ServeDeploySchema

    (application,) = ServeDeploySchema.model_validate(SERVE_CONFIG).applications
    build = pkgutil.resolve_name(application.import_path)
    assert isinstance(build(application.args | {"model": str(models / "qwen3")}), Application)


@pytest.mark.parametrize("command", NAMES["flags"])
def test_every_released_flag_exists(command):
    assert set(NAMES["flags"][command]) <= set(re.findall(r"--([\w-]+)", run(f"{command} --help")))


def test_every_released_python_name_exists():
    assert set(NAMES["__all__"]) <= set(sameseed.__all__)
    for name in [*(f"sameseed.{name}" for name in NAMES["__all__"]), *NAMES["imports"]]:
        assert pkgutil.resolve_name(name), name
    assert set(NAMES["Reply"]) <= set(sameseed.Reply.__annotations__)
