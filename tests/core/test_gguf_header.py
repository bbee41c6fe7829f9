"""What a GGUF file's header gives, and how a bad one is refused."""

import random
import shutil
import struct

import numpy as np
import pytest

from harness.gguf_files import Types, write_gguf
from harness.tokenizers import CHATML
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.frontend.planning.model import ServedModel

HUGE = struct.pack("<Q", 2**60)


@pytest.fixture
def write(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model, tmp_path / "source")
    return lambda name="model.gguf", **options: write_gguf(source, tmp_path / name, **options)


def served(path):
    return ServedModel(Settings(model=str(path)), open_checkpoint(str(path)))


def assert_refused(path, message):
    with pytest.raises(SetupError, match=message) as refusal:
        served(path)
    assert "\n" not in str(refusal.value)
    assert path.name[:5] in str(refusal.value)


def test_the_files_beside_it_are_not_read(write, tmp_path):
    path = write()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (tmp_path / name).write_text("{")
    (tmp_path / "chat_template.jinja").write_text("another")
    assert served(path).template.source == CHATML


def test_the_revision_is_that_of_the_content(write, tmp_path):
    path = write()
    revision = open_checkpoint(str(path)).revision
    copy = shutil.copy(path, tmp_path / "sha256-blob")
    assert open_checkpoint(str(copy), revision).revision == revision
    copy.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(SetupError, match="is not that of the file"):
        open_checkpoint(str(copy), revision)


def test_sampling_defaults_end_tokens_and_named_templates(write, caplog):
    keys = {
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
        "general.sampling.mirostat": 2,
        "general.sampling.xtc_probability": 0.0,
        "general.sampling.penalty_last_n": 64,
        "tokenizer.ggml.eot_token_id": 1,
        "tokenizer.ggml.suppress_tokens": [7],
        "tokenizer.chat_template.tool_use": "{{ tools }}",
    }
    model = served(write(keys=keys))
    assert model.generation.sampling == {"temperature": 0.7, "top_k": 20}
    assert model.generation.biases == {7: -np.inf}
    assert model.vocabulary.end_tokens == {0, 1, 2}  # by its name, as eot, and as eos
    assert (model.template.source, model.template.traits.lists_tools) == (CHATML, True)
    assert "not applied: general.sampling.mirostat, general.sampling.penalty_last_n." in caplog.text


def test_a_damaged_template_is_named(write, caplog):
    served(write(keys={"tokenizer.chat_template": "{% for"}))
    assert "model.gguf: tokenizer.chat_template, line 1" in caplog.text


def test_any_part_of_a_split_file_stands_for_all(write, tmp_path):
    first = write(split_max_tensors=12, small_first_shard=True)
    parts = sorted(tmp_path.glob("*.gguf"))
    checkpoint = open_checkpoint(str(parts[-1]))
    assert (len(parts), checkpoint.weight_files()) == (3, parts)
    parts[-1].write_bytes(parts[-1].read_bytes()[:-1] + b"\x01")
    assert open_checkpoint(str(first)).revision != checkpoint.revision
    assert_refused(shutil.copy(first, tmp_path / "renamed.gguf"), "must keep their names")
    parts[1].unlink()
    assert_refused(first, "00002-of-00003.gguf: No such file")


def test_a_folder_of_gguf_files_is_told_from_a_model(write, tmp_path):
    write()
    with pytest.raises(SetupError, match=r"Name one, such as .*model\.gguf"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.architecture": "deepseek2", "deepseek2.attention.kv_lora_rank": 8}, "latent attention"),
        ({"prism.hadamard.version": 1}, "stored rotated"),
        ({"llama.attention.head_count_kv": [2]}, "head_count_kv has 1 items, and block_count is 2"),
        ({"llama.nextn_predict_layers": 2}, "leaves no other layer"),
        ({"llama.feed_forward_length": None}, "lacks feed_forward_length"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor"),
        ({"llama.block_count": None}, "missing required field `block_count`"),
        ({"llama.block_count": 9999}, "lacks the tensor blk.9998"),
        ({"llama.attention.head_count": 0}, "head_count"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ({"tokenizer.ggml.pre": "novel"}, "pre is 'novel'"),
        ({"tokenizer.ggml.pre": None}, "lacks pre.*convert it"),
        ({"tokenizer.ggml.model": "t5"}, "'t5' is not supported"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type has 1 items"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "eos_token_id is 9999"),
        ({"tokenizer.ggml.merges": ["no such"]}, "tokenizer.ggml: .*out of vocabulary"),
        ({"tokenizer.chat_template": 5}, "tokenizer.chat_template"),
        ({"general.sampling.top_p": 7.0}, "top_p"),
    ],
)
def test_a_key_that_cannot_work_is_named(write, keys, message):
    assert_refused(write(keys=keys), message)


def test_mamba_layers_are_refused_by_name(write):
    skip = {"blk.0.ssm_d": (np.ones(4, np.float32), Types.F32)}
    path = write(keys={"general.architecture": "granitehybrid"}, tensors=skip)
    assert_refused(path, "'granitehybrid' is not supported, since it has Mamba layers")


def test_another_type_is_refused_by_name(write):
    assert_refused(write(tensors={"extra": (np.zeros((1, 54), np.uint8), Types.TQ1_0)}), "type TQ1_0")


def after(marker, skipped, new):
    def change(data):
        start = data.index(marker) + len(marker) + skipped
        return data[:start] + new + data[start + len(new) :]

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not a folder or a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (after(b"GGUF", 0, b"\0\0\0\3"), "little-endian"),
        (after(b"GGUF", 4, HUGE), f"claims {2**60} tensors"),
        (after(b"GGUF", 12, HUGE), f"claims {2**60} keys"),
        (after(b"GGUF", 20, HUGE), "bytes or more"),
        (after(b"ggml.tokens", 8, HUGE), "items in an array"),
        (after(b"output_norm.weight", 0, b"\xff\xff"), "dimensions"),
        (after(b"output_norm.weight", 4, HUGE), "cut short"),
        (after(b"output_norm.weight", 12, b"\x08"), r"shape \(48,\), which Q8_0 cannot have"),
        (after(b"output_norm.weight", 12, b"\xff"), "type number 255"),
        (after(b"output_norm.weight", 16, bytes(8)), "overlaps"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "twice"),
    ],
)
def test_a_damaged_file_gets_one_line(write, change, message):
    path = write()
    path.write_bytes(change(path.read_bytes()))
    assert_refused(path, message)


def test_no_changed_byte_of_the_header_raises_anything_else(write):
    path, generator, refused = write(), random.Random(0), 0
    data = path.read_bytes()
    end = data.index(b"output_norm.weight")
    for _ in range(150):
        changed = bytearray(data)
        changed[generator.choice([generator.randrange(700), generator.randrange(end)])] = generator.randrange(
            256
        )
        path.write_bytes(changed)
        try:
            Vocabulary.of(open_checkpoint(str(path)))
        except SetupError:
            refused += 1
    assert 50 < refused < 150
