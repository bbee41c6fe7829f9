"""Every family against transformers, on tiny random checkpoints and on two real models."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from harness.checkpoints import GPT2, SMOL, tiny_checkpoint
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.workers.model.configs import spec_of
from tests.support.engines import load, request, resized
from tests.support.reference import assert_logits_match, reference


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
GEMMA = {
    "sliding_window": 20,
    "query_pre_attn_scalar": 17,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 8.0},
}
MODELS = {
    "llama": ("llama", rope("default")),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED)),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama-yarn": ("llama", rope("yarn", **SCALED)),
    "llama-sharded": ("llama", {"shard_size": "40KB"}),
    "llama-bfloat16": ("llama", {"dtype": torch.bfloat16}),
    "llama-float16": ("llama", {"dtype": torch.float16}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "ministral": ("ministral", {"sliding_window": 20, "layer_types": GEMMA["layer_types"]}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA3_ROPES}),
    "gpt2": ("gpt2", {}),
}


@pytest.mark.parametrize(("family", "config"), MODELS.values(), ids=MODELS)
def test_logits_match_transformers(tmp_path, family, config):
    folder = tiny_checkpoint(tmp_path, family, **config)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard_size" in config)
    assert_logits_match(folder)


def test_a_config_in_the_form_of_transformers_4(tmp_path):
    folder = tiny_checkpoint(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    (folder / "config.json").write_text(json.dumps(config))
    assert_logits_match(folder)


@pytest.mark.parametrize(("parameters", "factor"), [({}, 1), ({"rope_type": "linear", "factor": 4.0}, 4)])
def test_rope_frequencies_are_rounded_alike_on_every_processor(tmp_path, parameters, factor):
    config = {"model_type": "qwen3", "head_dim": 256, "rope_parameters": {"rope_theta": 1e6, **parameters}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = [float(1 / np.float32(math.pow(1e6, pair / 128)) / factor) for pair in range(128)]
    assert list(spec_of(open_checkpoint(str(tmp_path))).layers[0].rope.frequencies) == expected


@pytest.mark.parametrize(
    ("config", "length"),
    [({"model_type": "gpt2"}, 1024), ({"model_type": "gemma3", "text_config": {"hidden_size": 8}}, 131072)],
)
def test_an_unstated_context_is_the_default_of_transformers(tmp_path, config, length):
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = AutoConfig.from_pretrained(tmp_path).get_text_config().max_position_embeddings
    assert open_checkpoint(str(tmp_path)).context_length() == theirs == length


def test_the_text_half_of_a_multimodal_gemma(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gemma3_text", **GEMMA)
    expected = load(folder).complete([request([5, 6, 7], logprobs=3)])
    config = {"model_type": "gemma3", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    rewrite_weights(
        folder,
        lambda weights: (
            {f"language_model.{name}": value for name, value in weights.items()}
            | {"vision_tower.patch.weight": torch.zeros(2, 2)}
        ),
    )
    assert load(folder).complete([request([5, 6, 7], logprobs=3)]) == expected


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_greedy_replies_equal_those_of_transformers(model):
    engine, theirs = load(model, max_model_len=256), reference(model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for text in ("The cat sat on the mat. The cat", "def fibonacci(n):\n    if n"):
        prompt = tokenizer.encode(text)
        for penalty in (1.0, 1.3):
            expected = theirs.generate(
                torch.tensor([prompt]), do_sample=False, max_new_tokens=24, repetition_penalty=penalty
            )
            ours = request(prompt, max_tokens=24, ignore_eos=False, temperature=0, repetition_penalty=penalty)
            assert resized(engine).complete([ours])[0].tokens == expected[0, len(prompt) :].tolist()


def rewrite_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: value.clone() for name, value in load_file(path).items()}), path)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {name: weights[name] for name in weights if name != NORM}, "lack norm.weight"),
        (
            lambda weights: weights | {"model.extra.bias": torch.zeros(3)},
            "no place for 1 weights.*extra.bias",
        ),
        (lambda weights: weights | {NORM: torch.zeros(3)}, r"shape \(3,\); the config says \(48,\)"),
        (lambda weights: weights | {NORM: torch.zeros(48, dtype=torch.int8)}, "unsupported type I8"),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, change, message):
    rewrite_weights(tiny_checkpoint(tmp_path), change)
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(("family", "table"), [("llama", "model.embed_tokens"), ("gpt2", "transformer.wte")])
def test_tied_embeddings_may_be_saved_as_the_head(tmp_path, family, table):
    folder = tiny_checkpoint(tmp_path, family, tie_word_embeddings=True)
    expected = load(folder).complete([request([5, 6, 7], logprobs=3)])
    rewrite_weights(
        folder, lambda weights: {name.replace(table, "lm_head"): weights[name] for name in weights}
    )
    assert load(folder).complete([request([5, 6, 7], logprobs=3)]) == expected


def test_a_truncated_file_is_named(tmp_path):
    path = tiny_checkpoint(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "family 'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"head_dim": 512}, "head size is 512"),
        ({"num_key_value_heads": 3}, "4 query heads cannot share 3"),
        ({"hidden_size": "wide"}, r"config\.json: .*hidden_size"),
        (rope("dynamic", factor=2.0), "RoPE of type 'dynamic'"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(tmp_path, change, message):
    path = tiny_checkpoint(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=message) as refusal:
        load(tmp_path)
    assert "\n" not in str(refusal.value)
