"""Where llama.cpp's converter puts each weight: its names, and how it cuts, joins and reorders tensors."""

import re

import gguf
import torch

_PAIRED = ("llama", "mistral3", "smollm3", "granite", "granitemoe")
_RENAMES = {
    r"language_model\.": "",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    r"(?<=\d)\.(block_sparse_moe\.)?experts\.": ".mlp.experts.",
    r"\.block_sparse_moe\.(?=(in|out)put_linear)": ".mlp.experts.",
    r"\.shared_mlp\.": ".mlp.shared_expert.",
    r"\.input_linear\.": ".gate_up_proj.",
    r"\.output_linear\.": ".down_proj.",
    r"_proj_bias$": "_proj.bias",
    r"\.dt_bias$": ".dt_proj.bias",
    r"(_proj|\.sinks|\.layer_scalar)$": r"\1.weight",
    r"model\.layers\.(\d+)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model\.layers\.(\d+)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
}
# The converter joins the first two in newer qwen35 files, and the others with its --fuse options.
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def laid_out(tensors, config, architecture, joined):
    """A checkpoint's tensors by their names in the file. Only the places of their elements change."""
    (number,) = [number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, found = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    text = {
        _renamed(name): tensor for name, tensor in tensors.items() if not re.search("vis|projector", name)
    }
    for name, tensor in _stacked(text).items():
        for part, own in _parts(name, tensor, config, architecture).items():
            stored = part if part.startswith("blk.") else names.get_name(part, (".weight", ".bias"))
            assert stored, part
            found[stored] = own
    return _joined(found) if joined else found


def _renamed(name):
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _stacked(tensors):
    found = {}
    for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(4), name)):
        found.setdefault(re.sub(r"(?<=experts\.)\d+\.", "", name), []).append(tensors[name])
    return {name: torch.stack(each) if len(each) > 1 else each[0] for name, each in found.items()}


def _parts(name, tensor, config, architecture):
    if architecture == "gpt2" and ".c_" in name and tensor.ndim == 2:
        return {name: tensor.T}
    if architecture in _PAIRED and ("q_proj" in name or "k_proj" in name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return {name: tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)}
    if ".linear_attn." in name:
        return _delta_net(name, tensor.squeeze(), config, alternating=architecture != "qwen3next")
    if architecture == "granite":
        name = name.replace("shared_expert.", "")
    if architecture == "gpt-oss" and ".experts." in name and tensor.ndim == 3:
        tensor = tensor.mT
    if "gate_up_proj" not in name or architecture in ("phi3", "gemma4"):
        return {name: tensor}
    gate, up = (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, dim=-2)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _delta_net(name, tensor, config, alternating):
    heads, sharing = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads

    def in_turn(values):
        return values.unflatten(0, (heads, sharing, -1)).transpose(0, 1).flatten(0, 2)

    if "in_proj_qkvz" in name:
        sizes = [config.linear_key_head_dim] * 2 + [sharing * config.linear_value_head_dim] * 2
        *qkv, z = (part.flatten(0, 1) for part in tensor.unflatten(0, (heads, -1)).split(sizes, dim=1))
        layer = name.split(".")[2]
        return {f"blk.{layer}.attn_qkv.weight": torch.cat(qkv), f"blk.{layer}.attn_gate.weight": z}
    if not alternating or ".norm." in name:
        return {name: tensor}
    if "out_proj" in name:
        return {name: in_turn(tensor.T).T}
    kept = 2 * heads * config.linear_key_head_dim if "qkv" in name or "conv1d" in name else 0
    return {name: torch.cat([tensor[:kept], in_turn(tensor[kept:])])}


def _joined(tensors):
    for whole, parts in _JOINED.items():
        for first in [name for name in tensors if f".{parts[0]}." in name]:
            names = [first.replace(parts[0], part) for part in parts]
            if all(name in tensors for name in names):
                own = [tensors.pop(name) for name in names]
                tensors[first.replace(parts[0], whole)] = torch.cat(own, dim=int("exps" in whole))
    return tensors
