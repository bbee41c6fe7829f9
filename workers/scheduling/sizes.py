"""How large an engine's tables and steps are. Of these, only the context can change a reply."""

from dataclasses import dataclass


def default_slots(device: str) -> int:
    return 256 if device == "cuda" else 32


def default_step_tokens(device: str) -> int:
    """Enough to keep the multipliers busy, and few enough that a long prompt does not stall the streams."""
    return 4096 if device == "cuda" else 256


@dataclass(frozen=True, kw_only=True)
class Sizes:
    context: int
    slots: int
    pages: int
    step_tokens: int
    prefix_cache: bool = True
    speculate: int = 0
    cheap_tokens: int = 8  # a step of this many costs little more than a step of one
    graphs: tuple[int, ...] = ()  # the token counts, ascending, to which decoding steps are padded

    @property
    def rows(self) -> int:
        """Of logits. Beyond one for each slot they serve drafts and the logprobs of prompts."""
        return min(self.step_tokens, max(self.slots, self.cheap_tokens, 64))
