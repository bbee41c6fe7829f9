"""RoPE frequencies. transformers computes the scaled kinds."""

from typing import Any

import torch

from sameseed.workers.model.families.refusal import refusal
from sameseed.workers.model.spec import Rope

_FIELDS = "rope_parameters or rope_scaling"
_SCALED = ("llama3", "linear", "yarn", "longrope")  # others change with the length, and so with the chunking


def choose_longrope_factors(config: Any, context: int) -> None:
    """transformers switches to the long factors as a sequence grows. We choose once, by the context."""
    whole = getattr(config, "rope_parameters", None) or {}
    for parameters in (whole, *whole.values()):  # each type of layer may have its own
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            config.standardize_rope_params()  # the original length may stand outside the parameters
            if context > parameters["original_max_position_embeddings"]:
                parameters["short_factor"] = parameters["long_factor"]


def rope_of(config: Any, layer_type: str, head_size: int, partial: bool) -> Rope:
    """`partial` is whether the family can turn only a part of each head."""
    own_type = layer_type if layer_type in config.rope_parameters else None
    parameters = config.rope_parameters[own_type] if own_type else config.rope_parameters
    kind, base, share = (
        parameters["rope_type"],
        parameters["rope_theta"],
        parameters.get("partial_rotary_factor", 1),
    )
    if share != 1 and not partial and kind != "proportional":
        raise refusal("partial_rotary_factor", "RoPE on a part of each head is not supported in this family")
    turning = int(head_size * share)
    if share != 1 and (not 0 < turning <= head_size or turning % 2):
        raise refusal(
            "partial_rotary_factor", f"RoPE cannot turn {turning} of a head's {head_size} dimensions"
        )
    if kind == "default":
        return Rope(tuple(_frequencies(base, turning).tolist()))
    if kind == "proportional":  # the slow pairs stand still
        frequencies = _frequencies(base, head_size) / parameters.get("factor", 1.0)
        frequencies[turning // 2 :] = 0
        return Rope(tuple(frequencies.tolist()))
    if kind not in _SCALED:
        known = ", ".join(("default", "proportional", *_SCALED))
        raise refusal(_FIELDS, f"RoPE of type {kind!r} is not supported; these are: {known}")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters["rope_theta"] = _Base(base)
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=own_type)
    if not (frequencies * scale).isfinite().all():
        raise refusal(_FIELDS, "the frequencies that they give are not finite")
    return Rope(tuple(frequencies.tolist()), scale)


class _Base(float):
    """torch's float32 powers differ between processors. Rounded from float64, they are the same on all."""

    def __pow__(self, exponents: Any) -> Any:  # type: ignore[override]
        return (float(self) ** exponents.double()).float()


def _frequencies(base: float, size: int) -> Any:
    return 1.0 / _Base(base) ** (torch.arange(0, size, 2).float() / size)
