"""A request's seeds, and other values derived from them, such as the ids of tool calls."""

import hashlib
import secrets

from sameseed.core.errors import RequestError

_BITS = 53  # JavaScript reads larger integers inexactly


def choice_seeds(seed: int | None, count: int) -> list[int]:
    """A seed for each of a prompt's choices. Sent with `n=1`, each reproduces its own choice."""
    if seed is None or seed == -1:
        seed = secrets.randbits(_BITS)
    elif not -(2**63) <= seed < 2**64:
        raise RequestError("seed must be a 64-bit integer.", "seed")
    return [seed, *(derive(seed, index) % 2**_BITS for index in range(1, count))]


def derive(seed: int, *details: object) -> int:
    """A 256-bit number that depends only on the arguments. The seed is taken modulo 2**64."""
    return int.from_bytes(hashlib.sha256(repr((seed % 2**64, *details)).encode()).digest())
