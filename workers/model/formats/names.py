"""One name for each weight, whichever family or class saved it. The names are Qwen's."""

import re

_RENAMES = {
    r"^(model\.|transformer\.|language_model\.)+": "",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.(mlp\.router(\.layer)?|router\.proj)\.": ".mlp.gate.",
    r"(?<=\d)\.experts\.": ".mlp.experts.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.mlp\.(?=(in|out)put_linear)": ".mlp.experts.",
    r"\.shared_mlp\.": ".mlp.shared_expert.",
    r"\.input_linear\.": ".gate_up_proj.",
    r"\.output_linear\.": ".down_proj.",
    # A stack of experts is no module, so its parts have no dot before them.
    r"_proj$": "_proj.weight",
    r"_proj_scale_inv$": "_proj.weight_scale_inv",
    r"_proj_(bias|blocks|scales|activation_scale)$": r"_proj.\1",
}
_PATTERNS = [(re.compile(pattern), replacement) for pattern, replacement in _RENAMES.items()]
_OLD_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$")
# The other towers of a multimodal model, and the layers that only predict drafts.
_NOT_THE_TEXT_MODEL = (
    *("vision_tower.", "multi_modal_projector.", "visual.", "embed_vision.", "vision_embedder."),
    *("audio_tower.", "embed_audio.", "mtp."),
)


def usual_name(stored: str) -> str | None:
    """None for a tensor that is never used."""
    for pattern, replacement in _PATTERNS:
        stored = pattern.sub(replacement, stored)
    return None if stored.startswith(_NOT_THE_TEXT_MODEL) or _OLD_BUFFERS.search(stored) else stored
