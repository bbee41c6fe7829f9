"""GGUF weights, against the `gguf` library and against transformers on the dequantized weights."""

import gguf
import numpy as np
import pytest
import torch

from harness.checkpoints import DEFAULT, tiny_checkpoint
from harness.families import GEMMA3_ROPES, MODELS, rope, tiny_family
from harness.gguf_files import Types, write_gguf
from sameseed import LLM
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.checkpoint.gguf import header
from sameseed.core.errors import SetupError
from sameseed.kernels.cpu import NumbaKernels
from sameseed.workers.model.configs import spec_of
from sameseed.workers.model.formats import gguf_blocks, open_weights
from sameseed.workers.model.formats.floats import DOUBLED_FP4
from tests.support.engines import load
from tests.support.reference import assert_logits_match
from tests.workers.test_families import reply, rewrite_weights

QUANTIZED = [name for name in header.TYPES if name not in header.DENSE_TYPES]
SIZES = {"hidden_size": 64, "intermediate_size": 96}  # rows of whole blocks
GEMMA = {"sliding_window": 20, "query_pre_attn_scalar": 24}
NARROW = {"moe_intermediate_size": 32}
# How each of the usual tiny models must differ, for the converter to keep all that it says.
CHANGES = {
    **{name: {} for name in ("llama-biased-tied", "llama-llama3", "llama-linear", "llama-yarn", "qwen3")},
    **{name: {} for name in ("phi3", "smollm3", "ministral3", "gpt-oss", "qwen3.5", "gemma4-small")},
    **{name: {"head_dim": DEFAULT} for name in ("granite", "granite-moe", "granite-4", "granite-4-moe")},
    **dict.fromkeys(("qwen3-moe", "qwen3.5-moe", "gemma4-large"), NARROW),
    "phi3-longrope": rope(
        "longrope",
        short_factor=[1.0, 1.1, 1.2, 1.3],
        long_factor=[1.5, 3.0, 7.0, 9.0],
        partial_rotary_factor=0.5,
    ),
    "mistral3": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2-moe": NARROW | {"mlp_only_layers": []},
    "qwen3-next": NARROW | {"decoder_sparse_step": 1},
}
FAMILIES = {
    **{name: (MODELS[name][0], MODELS[name][1] | changes) for name, changes in CHANGES.items()},
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPES}),
    "gpt2": ("gpt2", {}),
}


def written(tmp_path, name, *types, **options):
    """A file of one of the FAMILIES. Its folder is `tmp_path`."""
    family, config = FAMILIES[name]
    return write_gguf(
        tiny_checkpoint(tmp_path, family, **config | SIZES), tmp_path / "model.gguf", *types, **options
    )


def spec_in(path, context=512):
    return spec_of(open_checkpoint(str(path)), context)


def vector(*values):
    return np.array(values, np.float32), Types.F32


@pytest.mark.parametrize("name", QUANTIZED)
def test_any_bytes_give_the_librarys_weights_bit_for_bit(name, monkeypatch):
    monkeypatch.setattr(gguf_blocks, "_BLOCKS_AT_ONCE", 100)
    weights, size = gguf.GGML_QUANT_SIZES[Types[name]]
    data = np.random.default_rng(0).integers(0, 256, (256, 512 // weights * size), np.uint8)
    matrix = gguf_blocks.read_blocks(name, data, 256, 512)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, Types[name]))
    finite = expected.isfinite()
    assert finite.float().mean() > 0.9
    assert torch.equal(matrix.dequantized().view(torch.int32)[finite], expected.view(torch.int32)[finite])
    held = NumbaKernels(1).pack(matrix).nbytes
    assert held <= data.nbytes * (1.2 if "4" in name or "8" in name else 2.4)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    path = written(tmp_path, name, ("Q8_0", "Q4_0", "F16", "Q5_1"), joined=name == "qwen3-next")
    assert_logits_match(path, tmp_path, activations="float32")


def test_every_type_mixed_in_a_split_file(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    folder = tiny_checkpoint(tmp_path, **sizes)
    rewrite_weights(folder, lambda weights: {name: value / 3 for name, value in weights.items()})
    path = write_gguf(folder, tmp_path / "model.gguf", header.TYPES, split_max_tensors=8)
    assert_logits_match(path, folder, activations="float32")


@pytest.mark.parametrize(("family", "kind"), [("llama", "BF16"), ("gpt2", "F16")])
def test_an_unquantized_file_chats_as_its_folder_does(tmp_path, family, kind):
    folder = tiny_checkpoint(tmp_path, family)
    path = write_gguf(folder, tmp_path / "model.gguf", (kind,))
    asked = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
    (ours,), (theirs,) = (
        LLM(str(model)).chat([{"role": "user", "content": "Hi"}], **asked) for model in (path, folder)
    )
    assert (ours.text, ours.token_ids) == (theirs.text, theirs.token_ids)


@pytest.mark.parametrize("name", ["llama-biased-tied", "qwen3.5", "gemma4-small"])
def test_joined_matrices_are_read_as_separate_ones_are(tmp_path, name):
    paths = [written(tmp_path / str(flag), name, ("Q8_0",), joined=flag) for flag in (False, True)]
    assert any(".attn_qkv." in tensor.name for tensor in gguf.GGUFReader(paths[1]).tensors)
    assert reply(paths[0], activations="float32") == reply(paths[1], activations="float32")


def test_gpt_osss_experts_stay_in_mxfp4(tmp_path):
    path = written(tmp_path, "gpt-oss", ("MXFP4",))
    stack = open_weights(open_checkpoint(str(path))).take("layers.0.mlp.experts.down_proj.weight", 6, 64, 96)
    assert (stack.shape, stack.coding.table) == ((6 * 64, 96), DOUBLED_FP4)
    assert_logits_match(path, tmp_path, activations="float32")


def test_what_the_converter_widens_does_not_widen_the_model(tmp_path):
    path = written(tmp_path, "qwen3-next", ("BF16",))
    assert open_weights(open_checkpoint(str(path))).dtype == torch.bfloat16


@pytest.mark.parametrize("context", [128, 129])
def test_longropes_factors_are_chosen_by_the_context(tmp_path, context):
    ours, theirs = (
        spec_in(model, context).layers[0].rope for model in (written(tmp_path, "phi3-longrope"), tmp_path)
    )
    assert (*ours.frequencies, ours.scale) == pytest.approx((*theirs.frequencies, theirs.scale))


@pytest.mark.parametrize(
    ("name", "key", "config"),
    [
        ("gpt-oss", "gpt-oss.rope.scaling.yarn_truncate", {}),
        ("smollm3", "smollm3.attention.rope_pattern", {"no_rope_layers": DEFAULT}),
        ("qwen3.5", "qwen35.attention.recurrent_layers", {"layer_types": DEFAULT}),
    ],
)
def test_a_key_that_older_files_lack_has_the_published_models_value(tmp_path, name, key, config):
    folder = tiny_family(tmp_path, name, num_hidden_layers=4, **config)
    layers = spec_in(write_gguf(folder, tmp_path / "older.gguf", keys={key: None})).layers
    assert layers == spec_in(write_gguf(folder, tmp_path / "newer.gguf")).layers


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma3", {"keys": {"gemma3.rope.freq_base": None}}, r"lacks the key gemma3\.rope\.freq_base"),
        ("qwen3", {"keys": {"qwen3.expert_count": 8}}, "mixture of experts is not supported in qwen3"),
        ("gemma4-small", {"tensors": {"rope_freqs.weight": None}}, "lacks the tensor rope_freqs"),
        (
            "phi3-longrope",
            {"tensors": {"rope_factors_long.weight": None}},
            "lacks the tensor rope_factors_long",
        ),
        ("mixtral", {"tensors": {"blk.1.ffn_up_exps.weight": None}}, "lacks the tensor blk.1.ffn_up_exps"),
        ("qwen3.5", {"tensors": {"blk.0.ssm_a": vector(-1, -1, 1, -1)}}, "ssm_a must hold negative numbers"),
    ],
)
def test_a_file_without_what_its_family_needs_is_refused(tmp_path, name, change, message):
    with pytest.raises(SetupError, match=message):
        load(written(tmp_path, name, **change))


def test_yarns_ambiguous_factor_is_not_applied(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", **SIZES | FAMILIES["llama-yarn"][1])
    path = write_gguf(folder, tmp_path / "model.gguf", keys={"llama.rope.scaling.yarn_attn_factor": 0.5})
    assert_logits_match(path, folder, activations="float32")
    assert "not applied: llama.rope.scaling.yarn_attn_factor" in next(open_checkpoint(str(path)).warnings())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": {"blk.0.ffn_up.weight": None}}, "lacks the tensor blk.0.ffn_up.weight"),
        ({"tensors": {"blk.0.extra": vector(1)}}, "no place for 1 tensors, such as 'blk.0.extra'"),
        ({"tensors": {"output_norm.weight": vector(1)}}, r"shape \(1,\); its keys say \(64,\)"),
        ({"tensors": {"rope_freqs.weight": vector(*[0] * 12)}}, "positive numbers"),
        ({"tensors": {"blk.0.ffn_up.weight": (np.full((96, 68), 255, np.uint8), Types.Q8_0)}}, "not finite"),
        ({"keys": {"llama.rope.dimension_count": 12}}, "RoPE on a part"),
        ({"keys": {"llama.attention.causal": False}}, "attends to later tokens"),
        ({"keys": {"llama.attention.layer_norm_rms_epsilon": None}}, "rms_norm_eps"),
    ],
)
def test_a_file_that_does_not_fit_its_keys_gets_one_line(tmp_path, change, message):
    path = write_gguf(tiny_checkpoint(tmp_path, **SIZES), tmp_path / "model.gguf", **change)
    with pytest.raises(SetupError, match=rf"\A[^\n]*model\.gguf[^\n]*{message}[^\n]*\Z"):
        load(path)
