"""Default sizes. Callers of an engine need them too, so this imports no torch."""

DEFAULT_ADAPTERS = 8


def default_slots(device: str) -> int:
    return 256 if device == "cuda" else 32


def default_step_tokens(device: str) -> int:
    """Enough to keep the multipliers busy, and few enough that a long prompt does not stall the streams."""
    return 4096 if device == "cuda" else 256
