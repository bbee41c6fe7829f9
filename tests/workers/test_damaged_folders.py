"""Damage each field of a model's files in turn. The model loads, or one line says where the damage is."""

import json
import os
import random

import pytest

from harness.checkpoints import tiny_checkpoint
from harness.tokenizers import sentencepiece_tokenizer
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.frontend.planning.model import ServedModel
from sameseed.kernels.reference import ReferenceKernels
from sameseed.workers.startup import load_model

ABSENT = object()
VALUES = [ABSENT, None, "8k", "", 0, -1, 3, 1.5, 10**12, float("nan"), True, [], ["a"], [[1]], {}, {"a": 1}]
TRIES = int(os.environ.get("DAMAGE_TRIES", "1"))  # for each field; 16 tries every value
INDEX = "model.safetensors.index.json"
GENERATION = {
    "temperature": 0.7,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "suppress_tokens": [5],
    "bad_words_ids": [[6]],
    "sequence_bias": [[[7], 1.0]],
    "stop_strings": ["a"],
    "max_new_tokens": 9,
    "min_new_tokens": 2,
    "max_length": 99,
    "min_length": 2,
    "num_beams": 1,
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "beta_fast": 32}


def start(folder):
    settings, checkpoint = Settings(model=str(folder)), open_checkpoint(str(folder), weights=True)
    served = ServedModel(settings, checkpoint)
    served.tokenizer.encode("The cat", add_special_tokens=True)
    checkpoint.corrections(served.context_length)
    load_model(settings, checkpoint, served.context_length, ReferenceKernels())


def places(value, path=()):
    """Every field, and the first entry of each list and of the long tables."""
    keys = list(value) if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    for key in keys[:1] if path[-1:] in (("vocab",), ("weight_map",)) else keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def changed(content, path, value):
    key, *rest = path
    content = content.copy()
    if rest or value is not ABSENT:
        content[key] = changed(content[key], rest, value) if rest else value
    else:
        del content[key]
    return content


def merge_into(path, fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@pytest.mark.parametrize(
    ("file", "family", "options"),
    [
        ("config.json", "llama", {"rope_parameters": YARN}),
        ("config.json", "qwen2", {}),
        ("config.json", "gemma3_text", {}),
        ("config.json", "gpt2", {}),
        ("generation_config.json", "llama", {}),
        ("tokenizer.json", "qwen2", {}),
        ("tokenizer.json", "mistral", {}),
        ("tokenizer_config.json", "mistral", {}),
        ("special_tokens_map.json", "llama", {}),
        ("added_tokens.json", "llama", {}),
        (INDEX, "llama", {"shard_size": "100KB"}),
    ],
)
def test_each_field(tmp_path, file, family, options):
    tokenizer = sentencepiece_tokenizer() if family == "mistral" else None
    folder = tiny_checkpoint(tmp_path, family, tokenizer=tokenizer, **options)
    additions = {
        "generation_config.json": GENERATION,
        "tokenizer_config.json": {
            "added_tokens_decoder": {"1": {"content": "<s>", "special": True}},
            "additional_special_tokens": ["<s>"],
            "add_prefix_space": True,
            "chat_template": [{"name": "default", "template": "{{ messages }}"}],
        },
        "special_tokens_map.json": {"pad_token": {"content": "<|endoftext|>", "lstrip": False}},
        "added_tokens.json": {"<|im_end|>": 2},
    }
    merge_into(folder / file, additions.get(file, {}))
    start(folder)
    sound, generator, unexplained = json.loads((folder / file).read_text()), random.Random(file + family), []
    for path in places(sound):
        for value in generator.sample(VALUES, TRIES):
            if (path, value) == (("num_attention_heads",), ABSENT):
                continue  # its default clashes with hidden_size, which is then the field that is named
            (folder / file).write_text(json.dumps(changed(sound, path, value)))
            try:
                start(folder)
            except SetupError as error:
                message = str(error).replace(str(folder), "")
                if (
                    "\n" in message
                    or file not in message
                    or not any(str(key) in message for key in path if key)
                ):
                    unexplained.append((path, value, message))
    assert not unexplained, "\n".join(map(str, unexplained))


@pytest.mark.parametrize(
    ("file", "field", "value"),
    [
        ("config.json", "eos_token_id", "</s>"),
        ("generation_config.json", "eos_token_id", "</s>"),
        ("generation_config.json", "suppress_tokens", list(range(999))),
        ("config.json", "max_position_embeddings", "8k"),
        ("config.json", "max_position_embeddings", 10**12),
        ("config.json", "rope_parameters", YARN | {"original_max_position_embeddings": 10**12}),
        ("config.json", "num_key_value_heads", 0),
        ("config.json", "num_attention_heads", 0),
        ("config.json", "rms_norm_eps", -1.0),
        ("config.json", "is_causal", False),
        ("config.json", "layer_types", ["chunked_attention"] * 2),
        (INDEX, "weight_map", []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_value_that_cannot_work_is_refused(tmp_path, file, field, value):
    merge_into(tiny_checkpoint(tmp_path) / file, {field: value})
    with pytest.raises(SetupError, match=rf"\A[^\n]*\b{file}: [^\n]*{field}[^\n]*\Z"):
        start(tmp_path)


@pytest.mark.parametrize(
    "file",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
)
def test_a_file_that_did_not_arrive_whole_is_named(tmp_path, file):
    path = tiny_checkpoint(tmp_path) / file
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    for content in (b"", path.read_bytes()[:50], b"\x80\x81", pointer):
        path.write_bytes(content)
        with pytest.raises(SetupError, match=rf"\Acannot read {path}: [^\n]+\Z") as refusal:
            start(tmp_path)
    assert "git lfs pull" in str(refusal.value)
