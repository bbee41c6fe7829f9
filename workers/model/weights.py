"""Where a model's tensors come from."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sameseed.core.checkpoint import Checkpoint
from sameseed.core.checkpoint.files import CONFIG, WEIGHT_INDEX, WEIGHTS, unreadable
from sameseed.core.checkpoint.gguf.checkpoint import GgufCheckpoint
from sameseed.core.errors import SetupError
from sameseed.kernels.quantized import Weight
from sameseed.workers.model.formats.gguf_weights import GgufWeights

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PREFIX = re.compile(r"^(model\.|transformer\.|language_model\.)+")
# Buffers that older checkpoints saved, and the image half of a multimodal model.
_UNUSED = re.compile(r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$|^(vision_tower|multi_modal_projector)\.")
# The fields of config.json that decide whether a weight exists and what shape it has. The first match counts.
_DECIDED_BY = {
    r"^(embed_tokens|lm_head)": "vocab_size, hidden_size, tie_word_embeddings",
    r"^layers.*_proj\.bias": "attention_bias, mlp_bias",
    r"^layers.*\.mlp\.": "num_hidden_layers, intermediate_size",
    r"^layers.*\.self_attn\.": "num_hidden_layers, num_attention_heads, num_key_value_heads, head_dim",
    r"^layers": "model_type, num_hidden_layers",
    r"^w[tp]e": "vocab_size, n_positions, n_embd",
    r"^h\.": "n_layer, n_inner",
    r"": "model_type, architectures",
}


class Weights(Protocol):
    dtype: torch.dtype  # of the matrices that are not quantized

    def take(self, name: str, *shape: int) -> Weight: ...

    def holds(self, name: str) -> bool: ...


class WeightFiles:
    """Safetensors files. Names lose the prefixes that only say which class saved them."""

    integer_coded = False

    def __init__(self, files: list[Path]) -> None:
        self._left: dict[str, tuple[Path, str]] = {}
        is_indexed = any(path.name != WEIGHTS for path in files)
        self._searched = f"the files of weight_map in {WEIGHT_INDEX}" if is_indexed else WEIGHTS
        dtypes = set()
        for path in files:
            with _opened(path) as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    name, part = _PREFIX.sub("", stored), file.get_slice(stored)
                    if _UNUSED.search(name):
                        continue
                    if part.get_dtype() not in _DTYPES:
                        raise SetupError(
                            f"{path}: the weight {stored} has the unsupported type {part.get_dtype()}"
                        )
                    if len(part.get_shape()) == 2:
                        dtypes.add(_DTYPES[part.get_dtype()])
                    self._left[name] = (path, stored)
        self.dtype = reduce(torch.promote_types, dtypes) if dtypes else torch.float32

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._left:
            raise _mismatch(name, f"the model's weights lack {name}, which is not in {self._searched}")
        path, stored = self._left.pop(name)
        # A mapping for each tensor, so that the file's pages leave memory as the packed copy grows.
        with _opened(path) as file:
            tensor: Tensor = file.get_tensor(stored)
        if tensor.shape != shape:
            raise _mismatch(
                name, f"{stored} in {path.name} has the shape {tuple(tensor.shape)}; the config says {shape}"
            )
        return tensor

    def holds(self, name: str) -> bool:
        return name in self._left

    def check_all_taken(self) -> None:
        if self._left:
            name = min(self._left)
            raise _mismatch(name, f"the config has no place for {len(self._left)} weights, such as {name}")


def open_weights(checkpoint: Checkpoint) -> WeightFiles | GgufWeights:
    if isinstance(checkpoint, GgufCheckpoint):
        return GgufWeights(checkpoint)
    return WeightFiles(checkpoint.weight_files())


def _mismatch(weight: str, problem: str) -> SetupError:
    fields = next(fields for pattern, fields in _DECIDED_BY.items() if re.match(pattern, weight))
    return SetupError(f"{problem}. See {CONFIG}: {fields}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise unreadable(path, error) from error


class RandomWeights:
    """Weights of any shape, for checks and benchmarks. They keep activations near unit size."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu", seed: int = 0) -> None:
        self.dtype = dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def take(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self._generator, device=self._generator.device)
        if len(shape) == 2:
            return (noise / math.sqrt(shape[1])).to(self.dtype)
        return noise / 10 + name.endswith("weight")

    def holds(self, name: str) -> bool:
        return False
