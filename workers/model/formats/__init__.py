"""A reader for each kind of weight file. Quantized matrices come out in the form of `kernels.quantized`."""

from collections.abc import Mapping

from torch import Tensor

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.checkpoint.gguf.checkpoint import GgufCheckpoint
from sameseed.core.errors import SetupError
from sameseed.workers.model.formats.gguf_weights import GgufWeights
from sameseed.workers.model.formats.safetensors_weights import GptOssWeights, SafetensorsWeights

StoredWeights = SafetensorsWeights | GgufWeights


def open_weights(checkpoint: Checkpoint, replacements: Mapping[str, Tensor | None] = {}) -> StoredWeights:
    """`replacements` stand in for the tensors with these usual names, and None removes one."""
    if replacements and (isinstance(checkpoint, GgufCheckpoint) or checkpoint.is_quantized()):
        raise SetupError(
            "tensors cannot replace those of a GGUF file or a quantized checkpoint: give a folder"
        )
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufWeights(checkpoint)
    kind = GptOssWeights if checkpoint.config.get("model_type") == "gpt_oss" else SafetensorsWeights
    return kind(checkpoint.weight_files(), checkpoint.schemes(), replacements)
