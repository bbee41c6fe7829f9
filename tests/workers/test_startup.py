import hashlib
import subprocess
import sys

import pytest
import torch

from sameseed.core.checkpoint.file_hashes import REMEMBERED_FROM_BYTES, file_hash
from sameseed.core.errors import SetupError
from tests.support.engines import load, request


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_tokens": 511}, "kv_cache_tokens is 511, below the max_model_len of 512"),
        ({"kv_cache_tokens": 10**13}, "lower kv_cache_tokens"),
        ({"max_slots": 10**9}, "max_slots 1000000000 and step_tokens 1000000000 take"),
        ({"max_slots": 9, "step_tokens": 8}, "max_slots is 9, but a step_tokens of 8"),
        ({"max_model_len": 513}, "max_model_len is 513"),
        ({"device": "cuda", "kernels": "numba"}, "the numba kernels run on the CPU"),
    ],
)
def test_impossible_settings_are_refused(tiny_model, settings, message):
    with pytest.raises(SetupError, match=message):
        load(tiny_model, **settings)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_refused(tiny_model):
    with pytest.raises(SetupError, match="device is cuda, but torch finds no GPU"):
        load(tiny_model, device="cuda")


def test_every_slot_can_run(tiny_model):
    engine = load(tiny_model, max_slots=300)
    for n in range(300):
        engine.submit(engine.prepare(request([3], str(n))))
    assert len(engine.step()) == 300


def test_an_engine_loaded_in_inference_mode_runs_outside_it(tiny_model, loaded):
    with torch.inference_mode():
        engine = load(tiny_model)
    engine.runner.claim_memory()
    assert engine.complete([request([3, 4], logprobs=2)]) == loaded.complete([request([3, 4], logprobs=2)])


def test_a_program_may_have_changed_the_defaults_of_torch(tiny_model, loaded):
    expected = loaded.complete([request([3, 4], logprobs=2)])
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert load(tiny_model).complete([request([3, 4], logprobs=2)]) == expected
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_one_changed_byte_changes_the_hash_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path, content = tmp_path / "weights", bytearray(REMEMBERED_FROM_BYTES)
    for value in (1, 2):
        content[1_234_567] = value
        path.write_bytes(content)
        assert file_hash(path) == file_hash(path) == hashlib.sha256(content).digest()


@pytest.mark.parametrize(
    ("settings", "marked"),
    [  # for the reply 5 6 7 5 6 7 5 6 after the prompt 6 7, with contexts of two tokens
        ({}, "..xxx..."),
        ({"watermark_dedup": "none"}, "..xxxxxx"),
        ({"watermark_dedup": "all"}, "..x....."),
        ({"watermark_dedup": "all", "watermark_short_context": "pad"}, "..x....."),
        ({"watermark_short_context": "pad"}, "xxxxx..."),
        ({"watermark_history": 2}, "..xxxxxx"),
        ({"watermark_history": 3}, "..xxx..."),
        ({"watermark_history": None}, "..xxx..."),
    ],
)
def test_the_settings_decide_which_positions_are_marked(tiny_model, tmp_path, settings, marked):
    (tmp_path / "key").write_text("42")
    engine = load(tiny_model, watermark_key_file=str(tmp_path / "key"), watermark_context_width=2, **settings)
    reply = (5, 6, 7, 5, 6, 7, 5, 6)
    requests = [
        request([6, 7], str(n), reply=reply[:n], max_tokens=n + 1, watermarking=True) for n in range(8)
    ]
    assert "".join(".x"[output.watermarked] for output in engine.complete(requests)) == marked


def test_the_engine_runs_without_the_web_stack_or_llguidance(tiny_model):
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "starlette", "llguidance"]))
from tests.support.engines import load, request
print(len(load(sys.argv[1]).complete([request([3])])[0].tokens))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_model], capture_output=True, text=True, check=False
    )
    assert done.stdout == "12\n", done.stderr
