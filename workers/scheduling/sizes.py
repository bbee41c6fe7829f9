"""How large an engine's tables and steps are. Of these, only the context can change a reply."""

from dataclasses import dataclass

from sameseed.kernels.operands import pages_for
from sameseed.workers.scheduling.defaults import DEFAULT_ADAPTERS


@dataclass(frozen=True, kw_only=True)
class Sizes:
    context: int
    slots: int
    pages: int
    window_pages: int | None = None  # of the layers with a sliding window, if they have fewer
    spare_states: int = 8  # recurrent states beyond one for each slot, for snapshots and drafts; at least one
    step_tokens: int
    adapters: int = DEFAULT_ADAPTERS  # on the device at once
    adapter_rank: int = 64
    prefix_cache: bool = True
    speculate: int = 0
    cheap_tokens: int = 8  # a step of this many costs little more than a step of one
    graphs: tuple[int, ...] = ()  # the token counts, ascending, to which steps are padded and replayed
    overlap: bool = False  # plan each step while the one before runs

    def __post_init__(self) -> None:
        if self.overlap and self.speculate:
            raise ValueError("drafts depend on the latest token, so their steps cannot overlap")

    def cache_size(self, window: int | None) -> int:
        """The pages of the layers with this window, or for None the states."""
        if window is None:
            return self.slots + self.spare_states
        return self.window_pages if window and self.window_pages else self.pages

    def most_pages(self, window: int) -> int:
        """What one sequence can hold at once. Neither end of a window need be at a page boundary."""
        whole = pages_for(self.context)
        return min(whole, pages_for(window + self.step_tokens) + 2) if window else whole

    @property
    def rows(self) -> int:
        """The most sampler rows in a step: one for each slot, and room for drafts and prompt logprobs."""
        return min(self.step_tokens, max(self.slots, self.cheap_tokens, 64))
