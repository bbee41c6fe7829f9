"""transformers as the reference for a model's logits."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.engines import load, record_logits, request


def reference(model):
    is_multimodal = hasattr(AutoConfig.from_pretrained(model), "vision_config")
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


def assert_logits_match(folder, dense=None, **settings):
    """`dense` is the folder that transformers loads, if it is another."""
    engine = load(folder, step_tokens=100, kv_cache_tokens=512, max_model_len=512, **settings)
    logits = record_logits(engine)
    prompt = random.Random(0).choices(range(engine.vocabulary.size), k=290)
    (output,) = engine.complete([request(prompt, max_tokens=10, prompt_logprobs=0)])
    with torch.no_grad():
        expected = reference(dense or folder)(torch.tensor([prompt + output.tokens[:-1]])).logits[0]
    torch.testing.assert_close(torch.stack(list(logits["a"].values())), expected, atol=2e-4, rtol=1e-4)
    logprobs = expected.log_softmax(-1)[range(299), prompt[1:] + output.tokens][:289]
    assert [entry.value for entry in output.prompt_logprobs] == pytest.approx(logprobs.tolist(), abs=3e-4)
