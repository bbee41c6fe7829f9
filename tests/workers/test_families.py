"""Every family against transformers, on tiny random checkpoints and on two real models."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from harness.checkpoints import GPT2, SMOL, tiny_checkpoint
from harness.families import GEMMA, MODELS, rope, tiny_family
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.checkpoint.families import TEXT_FAMILIES, check_supported
from sameseed.core.errors import SetupError
from sameseed.workers.model.configs import spec_of
from sameseed.workers.model.families import DESCRIPTIONS
from tests.support.engines import load, request, resized
from tests.support.quantized_files import edit_config
from tests.support.reference import assert_logits_match, reference

FACTORS = {"short_factor": [2.0], "long_factor": [4.0]}
LONG_FROM_8 = rope("longrope", original_max_position_embeddings=8, **FACTORS)["rope_parameters"]


@pytest.mark.parametrize(("family", "config"), MODELS.values(), ids=MODELS)
def test_logits_match_transformers(tmp_path, family, config):
    folder = tiny_checkpoint(tmp_path, family, **config)
    assert (len(list(folder.glob("*.safetensors"))) > 1) == ("shard_size" in config)
    assert_logits_match(folder)


@pytest.mark.parametrize("name", ["mixtral", "qwen2-moe", "granite-4-moe", "qwen3.5-moe", "mistral3"])
def test_the_tensors_may_have_the_layout_of_transformers_own_modules(tmp_path, name):
    folders = [tiny_family(tmp_path / str(flag), name, original_format=flag) for flag in (True, False)]
    assert len({frozenset(load_file(folder / "model.safetensors")) for folder in folders}) == 2
    assert reply(folders[0]) == reply(folders[1])


def reply(folder, **settings):
    return load(folder, **settings).complete([request([5, 6, 7], logprobs=3)])


def test_what_the_hub_stores_beside_the_text_model_is_skipped(tmp_path):
    folder = tiny_family(tmp_path, "gemma4-small")
    expected = reply(folder)

    def with_extras(weights):
        towers = ("mtp.fc", "model.audio_tower.layers.0", "model.embed_audio.a", "model.embed_vision.a")
        shared = {
            f"model.layers.3.self_attn.{part}.weight": weights[f"model.layers.1.self_attn.{part}.weight"] * 2
            for part in ("k_proj", "v_proj", "k_norm")
        }
        return weights | shared | {f"{tower}.weight": torch.zeros(2, 2, dtype=torch.int8) for tower in towers}

    rewrite_weights(folder, with_extras)
    assert reply(folder) == expected


def test_gemma_4_with_the_hubs_names_for_its_head_sizes(tmp_path):
    folder = tiny_family(tmp_path, "gemma4-unified")
    expected, config = reply(folder), json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": 512, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    assert reply(folder) == expected


def test_longrope_takes_its_short_factors_if_the_context_is_short(tmp_path):
    folder, prompt = tiny_family(tmp_path, "phi3-longrope"), list(range(10, 110))
    (output,) = load(folder, max_model_len=128).complete([request(prompt, max_tokens=1, prompt_logprobs=0)])
    expected = reference(folder)(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(99), prompt[1:]]
    assert [entry.value for entry in output.prompt_logprobs] == pytest.approx(expected.tolist(), abs=3e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("phi3", {"original_max_position_embeddings": 8, "rope_scaling": {"type": "longrope", **FACTORS}}),
        ("llama", {"original_max_position_embeddings": 8, "rope_scaling": {"type": "longrope", **FACTORS}}),
        (
            "gemma3_text",
            {"rope_parameters": {"full_attention": LONG_FROM_8, "sliding_attention": LONG_FROM_8}},
        ),
    ],
)
def test_longrope_takes_its_long_factors_just_past_the_original_length(tmp_path, family, fields):
    config = {"model_type": family, "hidden_size": 64, "num_attention_heads": 32, "head_dim": 2, **fields}
    (tmp_path / "config.json").write_text(json.dumps(config))
    specs = (spec_of(open_checkpoint(str(tmp_path)), context) for context in (8, 9))
    assert [{layer.rope.frequencies for layer in spec.layers} for spec in specs] == [{(1 / 2,)}, {(1 / 4,)}]


def test_the_two_lists_of_families_agree():
    assert set(TEXT_FAMILIES) == DESCRIPTIONS.keys() == {family for family, _ in MODELS.values()}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["linear_attention"]}, "Mamba layers"),
        ({"model_type": "granitemoehybrid"}, "Mamba layers"),
        (
            {"model_type": "nemotron_h", "mamba_num_heads": 8},
            "'nemotron_h' is not supported, since it has Mamba",
        ),
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "latent attention"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4", "kv_lora_rank": 8}}, "latent"),
        ({"model_type": "mistral3", "text_config": {"model_type": "other"}}, "'other' is not supported"),
    ],
)
def test_the_config_alone_refuses_what_is_not_served(config, message):
    with pytest.raises(SetupError, match=message):
        check_supported(config)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 7}, "cannot take 7 of 6 experts"),
        ("mixtral", {"num_local_experts": 5}, r"gate\.weight .* has the shape \(6, 48\).*num_local_experts"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("gpt-oss", {"swiglu_limit": 3.0}, "swiglu_limit: it must be 7"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "multiple of linear_num_key_heads"),
        ("qwen3.5", {"linear_conv_kernel_dim": 2}, "linear_conv_kernel_dim: it must be 4"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type: .* only with silu"),
        ("qwen3.5", {"layer_types": ["linear_attention"] * 3}, "without any attention layer"),
        ("gemma4-small", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "attends to later tokens"),
    ],
)
def test_an_unsupported_variant_of_a_family_is_refused_by_name(tmp_path, name, change, message):
    edit_config(tiny_family(tmp_path, name), **change)
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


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
        ({"head_dim": 514}, "head size is 514"),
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
