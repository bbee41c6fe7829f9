"""GGUF weights, against the `gguf` library and against transformers on the dequantized weights."""

import gguf
import numpy as np
import pytest
import torch

from harness.checkpoints import tiny_checkpoint
from harness.families import GEMMA3_ROPES, MODELS
from harness.gguf_files import Types, write_gguf
from sameseed import LLM
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.checkpoint.gguf import header
from sameseed.core.errors import SetupError
from sameseed.kernels.cpu import NumbaKernels
from sameseed.workers.model.formats import gguf_blocks
from tests.support.engines import load
from tests.support.reference import assert_logits_match
from tests.workers.test_families import rewrite_weights

QUANTIZED = [name for name in header.TYPES if name not in header.DENSE_TYPES]
SIZES = {"hidden_size": 64, "intermediate_size": 96}  # rows of whole blocks
GEMMA = {"sliding_window": 20, "query_pre_attn_scalar": 24}
FAMILIES = {
    **{
        name: MODELS[name]
        for name in ("llama-biased-tied", "llama-llama3", "llama-linear", "llama-yarn", "qwen3")
    },
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPES}),
    "gpt2": ("gpt2", {}),
}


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


@pytest.mark.parametrize(("family", "config"), FAMILIES.values(), ids=FAMILIES)
def test_logits_match_transformers(tmp_path, family, config):
    folder = tiny_checkpoint(tmp_path, family, **SIZES | config)
    path = write_gguf(folder, tmp_path / "model.gguf", ("Q8_0", "Q4_0", "F16", "Q5_1"))
    assert_logits_match(path, folder, activations="float32")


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


def test_gemma3_without_its_rope_base_is_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gemma3_text", **SIZES | FAMILIES["gemma3"][1])
    path = write_gguf(folder, tmp_path / "model.gguf", keys={"gemma3.rope.freq_base": None})
    with pytest.raises(SetupError, match=r"lacks the key gemma3\.rope\.freq_base"):
        load(path)


def test_yarns_ambiguous_factor_is_not_applied(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", **SIZES | FAMILIES["llama-yarn"][1])
    path = write_gguf(folder, tmp_path / "model.gguf", keys={"llama.rope.scaling.yarn_attn_factor": 0.5})
    assert_logits_match(path, folder, activations="float32")
    assert "not applied: llama.rope.scaling.yarn_attn_factor" in next(open_checkpoint(str(path)).warnings())


def vector(*values):
    return np.array(values, np.float32), Types.F32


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
