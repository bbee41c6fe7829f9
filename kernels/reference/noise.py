"""Gumbel noise as a pure function of a key and a position, from the seed or from a watermark."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sameseed.kernels.operands import Watermark
from sameseed.kernels.philox import CONTEXT_TAG, DRAW, KEY_STEPS, MULTIPLIERS, ROUNDS, ROUTE, TOKEN_TAG, WORD


def philox(counter: Sequence[Tensor | int], key: Sequence[int]) -> Tensor:
    """Philox4x32-10. The four words of each block lie along the result's last dimension."""
    a, b, c, d = torch.broadcast_tensors(*(torch.as_tensor(word) & WORD for word in counter))
    low, high = (word & WORD for word in key)
    for _ in range(ROUNDS):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]  # wrapping keeps all 64 bits
        a, b, c, d = (
            (second >> 32 & WORD) ^ b ^ low,
            second & WORD,
            (first >> 32 & WORD) ^ d ^ high,
            first & WORD,
        )
        low, high = (low + KEY_STEPS[0]) & WORD, (high + KEY_STEPS[1]) & WORD
    return torch.stack([a, b, c, d], dim=-1)


def token_words(tokens: int, counter: Sequence[int], key: Sequence[int]) -> Tensor:
    return philox([torch.arange(-(-tokens // 4)), *counter], key).flatten()[:tokens]


def seed_noise(tokens: int, position: int, key: Sequence[int]) -> Tensor:
    words = token_words(tokens, (position, DRAW, 0), key)
    v = ((words.double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -(-torch.log1p(-v)).log().float()


def watermark_words(tokens: int, context: Sequence[int], key: int) -> Tensor:
    low, high = key & WORD, key >> 32
    state = [CONTEXT_TAG, len(context), 0, 0]
    for offset in range(0, len(context), 4):
        block = [context[offset + lane] if offset + lane < len(context) else WORD - lane for lane in range(4)]
        state = philox([a ^ b for a, b in zip(state, block, strict=True)], (low ^ offset, high)).tolist()
    return token_words(tokens, state[:3], (low ^ state[3], high ^ TOKEN_TAG))


def watermark_noise(tokens: int, context: Sequence[int], key: int) -> Tensor:
    u = (((watermark_words(tokens, context, key) >> 8) + 1).double() / (2**24 + 1)).float()
    return -(-u.double().log()).log().float()


def watermark_key(watermark: Watermark, position: int, seed_key: Sequence[int]) -> int:
    routing_word = int(philox((0, position, ROUTE, 0), seed_key)[0])
    return watermark.keys[routing_word < watermark.second_key_below]


def fresh_context(prompt: list[int], reply: list[int], watermark: Watermark) -> list[int] | None:
    """The context of the next position, or None if that position goes unmarked."""
    width = watermark.width
    if len(reply) < width and not watermark.pad:
        return None
    searched = prompt + reply if watermark.search_prompt else reply
    padded = [-1] * width + searched
    context = ([-1] * width + reply)[-width:]
    earlier = range(max(0, len(searched) - watermark.history), len(searched))
    return None if any(padded[start : start + width] == context for start in earlier) else context
