import subprocess
import sys

import pytest
import torch

from sameseed.protocol.errors import SetupError
from tests.checkpoints import tiny_checkpoint
from tests.engine.support import load


def test_the_fingerprint_follows_what_can_change_a_reply(tiny_model, tmp_path):
    for key in (1, 2):
        (tmp_path / f"key{key}").write_text(str(key))
    marked = {"watermark_key_file": str(tmp_path / "key1")}
    changes = [
        {},
        {"dtype": "bfloat16"},
        {"max_model_len": 100},
        {"reasoning_share": 0.5},
        {"chat_template": "{{ messages }}"},
        {"logit_bias_presets": {"a": {"ban_scripts": ["Han"]}}},
        marked,
        marked | {"watermark_context_width": 2},
        {"watermark_key_file": str(tmp_path / "key2")},
    ]
    prints = [load(tiny_model, **change).fingerprint for change in changes]
    prints.append(load(tiny_checkpoint(tmp_path / "other", rms_norm_eps=0.1)).fingerprint)
    assert len(set(prints)) == len(prints)

    neutral = {"threads": 1, "max_slots": 2, "step_tokens": 7, "speculate": 3, "prefix_cache": False}
    assert load(tiny_model, kv_cache_tokens=600, **neutral).fingerprint == prints[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_tokens": 511}, "kv_cache_tokens is 511, below the max_model_len of 512"),
        ({"kv_cache_tokens": 10**13}, "lower kv_cache_tokens"),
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


def test_the_engine_runs_without_the_web_stack_or_llguidance(tiny_model):
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "starlette", "llguidance"]))
from tests.engine.support import load, request
print(len(load(sys.argv[1]).complete([request([3])])[0].tokens))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_model], capture_output=True, text=True, check=False
    )
    assert done.stdout == "12\n", done.stderr
