"""A reader for each kind of weight file. Quantized matrices come out in the form of `kernels.quantized`."""

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.checkpoint.gguf.checkpoint import GgufCheckpoint
from sameseed.workers.model.formats.gguf_weights import GgufWeights
from sameseed.workers.model.formats.safetensors_weights import GptOssWeights, SafetensorsWeights


def open_weights(checkpoint: Checkpoint) -> SafetensorsWeights | GgufWeights:
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufWeights(checkpoint)
    kind = GptOssWeights if checkpoint.config.get("model_type") == "gpt_oss" else SafetensorsWeights
    return kind(checkpoint.weight_files(), checkpoint.schemes())
