"""Seeds, and the ids that follow from them."""

import hashlib
import secrets

from sameseed.core.errors import RequestError

_BITS = 53  # JavaScript reads larger integers inexactly


def choice_seeds(seed: int | None, count: int) -> list[int]:
    """The seeds of one prompt's choices. Sent back alone, each gives its choice again."""
    if seed is None or seed == -1:
        seed = secrets.randbits(_BITS)
    elif not -(2**63) <= seed < 2**64:
        raise RequestError("seed must be a 64-bit integer.", "seed")
    return [seed, *(derive(seed, index) % 2**_BITS for index in range(1, count))]


def derive(seed: int, *details: object) -> int:
    """A 256-bit number that depends only on the arguments. A seed's sign does not count, only its bits."""
    return int.from_bytes(hashlib.sha256(repr((seed % 2**64, *details)).encode()).digest())
