"""From the loader's name for a weight to its name in a GGUF file."""

import re

from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

_PREFIXES = ("model.", "transformer.", "")  # which the loader's names lack
_ARCHITECTURE_IDS = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}
# What the converter names by rules of its own, and not by the `gguf` library's table.
_IN_A_LAYER = {
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+\.")


class StoredNames:
    def __init__(self, architecture: str, layers: int) -> None:
        self._table = get_tensor_name_map(_ARCHITECTURE_IDS[architecture], layers)
        self._joins_gate_and_up = architecture == "phi3"

    def of(self, name: str) -> str:
        """`name` itself, if the architecture has no such tensor. An expert has the name of its stack."""
        layer, _, within = name.removeprefix("layers.").partition(".")
        if within in _IN_A_LAYER:
            return f"blk.{layer}.{_IN_A_LAYER[within]}"
        if within.startswith("mlp.gate_up_proj.") and not self._joins_gate_and_up:
            return name  # the table would give ffn_up, which is then only one half
        stacked = _ONE_EXPERT.sub("", name)
        found = (self._table.get_name(prefix + stacked, (".weight", ".bias")) for prefix in _PREFIXES)
        return next(filter(None, found), name)
