import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from tests.support.replies import HUB_NAMES


def model_folder(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    (folder / "model.safetensors").write_bytes(bytes(100_000))
    return str(folder)


def test_a_hub_model_is_pinned_to_its_commit_and_opens_from_the_cache_when_the_hub_is_down():
    checkpoint = open_checkpoint(HUB_NAMES["gpt2"], weights=True)
    assert len(checkpoint.revision) == 40
    assert open_checkpoint(HUB_NAMES["gpt2"], checkpoint.revision) == checkpoint
    assert [file.name for file in checkpoint.weight_files()] == ["model.safetensors"]
    assert checkpoint.context_length(None) == 1024

    code = f"""
import sys
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.tokens.vocabulary import Vocabulary
checkpoint = open_checkpoint({checkpoint.name!r}, weights=True)
print(checkpoint.revision, Vocabulary.of(checkpoint).size, *{{"transformers", "torch"}} & set(sys.modules))
open_checkpoint("nobody/nothing")
"""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        run = subprocess.run(
            [sys.executable, "-c", code], env=os.environ | hub, capture_output=True, text=True
        )
    assert run.stdout.split() == [checkpoint.revision, "50257"]
    assert "SetupError: model 'nobody/nothing' is not a folder" in run.stderr.splitlines()[-1]


def test_a_folder_revision_follows_its_content_not_its_place(tmp_path):
    folder = model_folder(tmp_path / "a")
    revision = open_checkpoint(folder).revision
    copy = shutil.copytree(folder, tmp_path / "b")
    (copy / "notes.json").write_text("{}")
    assert open_checkpoint(str(copy), revision, weights=True).revision == revision
    (copy / "model.safetensors").write_bytes(bytes(70_000) + b"\1" + bytes(29_999))
    with pytest.raises(SetupError, match="revision"):
        open_checkpoint(str(copy), revision)
    assert open_checkpoint(model_folder(tmp_path / "c", rope_theta=1)).revision != revision


def test_shards_are_those_that_the_index_names(tmp_path):
    folder = model_folder(tmp_path)
    index = {"weight_map": {"x": "b.safetensors", "y": "a.safetensors", "z": "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "a.safetensors").touch()
    with pytest.raises(SetupError, match=r"lacks b\.safetensors"):
        open_checkpoint(folder, weights=True)
    (tmp_path / "b.safetensors").touch()
    assert [file.name for file in open_checkpoint(folder).weight_files()] == [
        "a.safetensors",
        "b.safetensors",
    ]


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"rope_scaling": None}, 100),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 200),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, 400),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 25}}, 100),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 20}}, 100),
        ({"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8}}, 100),
        ({"text_config": {"max_position_embeddings": 70}}, 70),
    ],
)
def test_context_length(tmp_path, config, length):
    checkpoint = open_checkpoint(model_folder(tmp_path, max_position_embeddings=100, **config))
    assert (checkpoint.context_length(None), checkpoint.context_length(50)) == (length, 50)
    with pytest.raises(SetupError, match=f"max_model_len is {length + 1}.*{length}"):
        checkpoint.context_length(length + 1)


def test_a_context_length_that_the_config_does_not_state(tmp_path):
    assert open_checkpoint(model_folder(tmp_path, model_type="gemma3_text")).context_length() == 131072
    unknown = open_checkpoint(model_folder(tmp_path))
    assert unknown.context_length(50) == 50
    with pytest.raises(SetupError, match="set max_model_len"):
        unknown.context_length()


@pytest.mark.parametrize(
    "model", ["", "/no/such/folder", "./nothing", "~nobody/x", "a/b/c", "two\nlines", "x" * 999]
)
def test_a_name_that_is_no_model_is_refused_in_one_line(model):
    with pytest.raises(SetupError, match=r"\Amodel [^\n]*folder[^\n]*\Z"):
        open_checkpoint(model)


@pytest.mark.parametrize("content", [None, "{", "[1]"])
def test_a_missing_or_broken_config_is_named(tmp_path, content):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(SetupError, match=r"config\.json"):
        open_checkpoint(str(tmp_path))
