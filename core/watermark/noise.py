"""The watermark's noise in NumPy: a hash of the key, the context and the token (docs/watermarking.md)."""

import numpy as np
from numpy.typing import NDArray

# 32-bit words, held in 64 bits so that their products fit.
Words = NDArray[np.uint64]

LOW = 0xFFFFFFFF
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
CONTEXT_DOMAIN, TOKEN_DOMAIN = 0x574D4358, 0x574D544B


def philox(counter: Words, low: Words | int, high: int) -> Words:
    """Philox4x32-10 of `counter`, which is [4, positions], under the two halves of a key."""
    a, b, c, d = counter
    for turn in range(10):
        k0, k1 = (low + turn * KEY_STEPS[0]) & LOW, (high + turn * KEY_STEPS[1]) & LOW
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ k0, second & LOW, (first >> 32) ^ d ^ k1, first & LOW
    return np.stack([a, b, c, d])


def words(key: int, contexts: NDArray[np.int64], tokens: NDArray[np.int64]) -> Words:
    """A random word per token. `contexts` is [positions, width], oldest first, with -1 for no token."""
    count, width = contexts.shape
    low, high = key & LOW, key >> 32
    state = np.repeat(np.array([[CONTEXT_DOMAIN], [width], [0], [0]], np.uint64), count, axis=1)
    for offset in range(0, width, 4):
        for lane in range(4):
            given = offset + lane < width
            state[lane] ^= (contexts[:, offset + lane] & LOW).astype(np.uint64) if given else LOW - lane
        state = philox(state, low ^ offset, high)
    counter = np.stack([(tokens // 4).astype(np.uint64), *state[:3]])
    return np.choose(tokens % 4, philox(counter, state[3] ^ low, high ^ TOKEN_DOMAIN)).astype(np.uint64)


def uniforms(words: Words) -> NDArray[np.float32]:
    """Map random words to floats strictly between 0 and 1."""
    return (((words >> 8) + 1) / (2**24 + 1)).astype(np.float32)
