"""Build a `PackedBias`, the canonical form of a `logit_bias`."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from sameseed.core.errors import RequestError
from sameseed.core.messages import PackedBias
from sameseed.core.tokens.masks import Flags, pack


def pack_bias(banned: Flags, biased: Flags, values: NDArray[np.float32], param: str) -> PackedBias | None:
    """Each array has an entry for every token. A ban overrides a bias. Returns None if there is neither."""
    if banned.all():
        raise RequestError(f"{param} leaves no token: the whole vocabulary is banned", param)
    ids = np.flatnonzero(biased & ~banned)
    if not len(ids) and not banned.any():
        return None
    biases = values[ids] + np.float32(0)  # turns -0.0 into 0.0
    parts = (pack(banned).tobytes(), ids.astype("<i4").tobytes(), biases.astype("<f4").tobytes())
    return PackedBias(hashlib.sha256(b"".join(parts)).digest(), *parts)
