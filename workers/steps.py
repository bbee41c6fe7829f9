"""What the scheduler and the runner exchange in a step.

A step has two halves: the forward pass, then sampling. Each plan is a plain, complete value that refers to
no live sequence. So it can be sent to another process, and the scheduler can move on while it runs.
"""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from sameseed.core.checkpoint.adapter import Adapter
from sameseed.core.messages import PackedBias, Sampling


class CachePlaces(Struct, gc=False):
    """Where the layers keep a sequence's earlier tokens."""

    pages: dict[int, bytes]  # by window: its KV pages, as int32
    state: int | None = None  # the cell that its recurrent state is loaded from; NONE at its start
    saves: dict[int, int] = {}  # the cell for the state after so many of its tokens


class Chunk(Struct, gc=False):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    start: int  # the first token's position
    places: CachePlaces
    sampled_row: int | None = None  # if set, the only token is the one that this row sampled a step ago
    adapter_row: int | None = None


class SlotSetup(Struct, kw_only=True):
    """What the device must know of a sequence that has just been given a slot."""

    slot: int
    prompt: tuple[int, ...]
    reply: list[int]
    seed: int
    sampling: Sampling
    bias_row: int | None = None
    bias: PackedBias | None = None  # only if the row does not hold it yet
    adapter_row: int | None = None
    adapter: Adapter | None = None  # likewise


class ForwardPlan(Struct):
    chunks: list[Chunk]
    setups: list[SlotSetup]
    needs_logits: bool


class Commit(Struct, gc=False):
    """Reply tokens that a slot's history and counts lack."""

    slot: int
    start: int  # the first token's position
    tokens: list[int]


class SamplerRow(Struct, gc=False):
    """A position at which a token is sampled, or at which a prompt's token is scored."""

    source: int  # which token of the forward pass gives the logits, counting through all its chunks
    slot: int
    position: int  # in the reply
    drafts: list[int]  # the uncommitted tokens just before it
    forced: int | None
    logprobs: int | None  # how many alternatives to report
    bans: bytes | None = None  # a bitmask of tokens
    processed: bool = False  # whether the logprobs are those that the token is drawn from


class SamplerPlan(Struct):
    commits: list[Commit]
    rows: list[SamplerRow]


@dataclass(frozen=True)
class Results:
    """The kernels' `Samples`, on the host. The next sampler plan overwrites the arrays."""

    tokens: list[int]
    marked: list[int]
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    top_tokens: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]
