"""What the kernels take: weights, a step's inputs, the slot tables and the sampler's results.

Index tensors are int32. Only the last dimension of a tensor is sure to be contiguous. An entry of
`NONE` marks padding or absence, and padding never affects a real entry's result.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Literal

from torch import Tensor

from sameseed.kernels.quantized import Coding

PAGE_TOKENS = 16
MAX_HEAD_SIZE = 512
CONVOLUTION_TOKENS = 4  # that the delta rule's convolution spans
STACK_ALIGNMENT = 16  # each expert of a stack has a multiple of this many outputs
ADAPTER_BLOCK = 16  # rows that take an adapter's update together
TOP_LOGPROBS = 20
NONE = -1

# In `Samples.tokens`, in place of a token.
NO_TOKEN_LEFT = -1
NOT_FINITE = -2

# Penalised logits are clamped to this, so that dividing by any temperature stays finite.
LOGIT_LIMIT = 1e30

Activation = Literal["silu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
# gpt-oss's clamped_swiglu is g * sigmoid(ALPHA * g) * (u + 1), with g and the size of u cut to LIMIT.
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
UNIT_LENGTH_EPS = 1e-6  # added to the squared length of the delta rule's queries and keys


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def blocks_for(tokens: int, adapters: int) -> int:
    """The most `AdapterBlocks` in a step. Each adapter's last one may be nearly empty."""
    return min(tokens, adapters + max(tokens - adapters, 0) // ADAPTER_BLOCK)


@dataclass(frozen=True)
class Matrix:
    """A linear layer or an embedding table, as `Kernels.pack` laid it out."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # float32 [outputs]
    coding: Coding | None = None  # if set, `data` holds quantized codes

    @property
    def nbytes(self) -> int:
        grids = self.coding.grids if self.coding else ()
        return self.data.nbytes + sum(grid.values.nbytes for grid in grids)


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm (which subtracts the mean first) if there is a bias."""

    weight: Tensor  # float32 [width]
    eps: float
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention:
    """One layer's attention. A row of its input holds all query heads, then key heads, then value heads."""

    heads: int
    kv_heads: int
    head_size: int  # even, and at most MAX_HEAD_SIZE
    scale: float
    window: int = 0  # a query sees this many keys, its own included; 0 for all
    soft_cap: float = 0.0  # a scaled score s becomes cap * tanh(s / cap); 0 for none
    # float32 [positions, R]: cosines, then sines. A head's first R dimensions turn, i paired with i + R / 2.
    rotation: Tensor | None = None
    query_norm: Norm | None = None  # RMS, over each head, before the rotation
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    query_scales: Tensor | None = None  # float32 [positions], applied after the rotation
    sinks: Tensor | None = None  # float32 [heads]: one more score, not scaled, for a value of zero
    # The heads and KV heads of all shards together. Where a tile's shape orders a sum, it follows these.
    unsharded: tuple[int, int] | None = None


@dataclass(frozen=True)
class KVCache:
    """One layer's pages, as `Kernels.kv_cache` laid them out. Unwritten parts hold anything, even NaN."""

    keys: Tensor  # [pages, ...]
    values: Tensor


@dataclass(frozen=True)
class Batch:
    """The tokens of one step. Those of a sequence are adjacent, at consecutive positions."""

    tokens: Tensor  # [tokens]; 0 in padding
    positions: Tensor  # [tokens]; 0 in padding
    places: Tensor  # [tokens] page * PAGE_TOKENS + offset, where the key and value go; NONE in padding
    token_starts: Tensor  # [sequences + 1]; padding sequences come last and have no tokens
    page_starts: Tensor  # [sequences] where each sequence's pages begin in `pages`
    pages: Tensor  # [any]; a page that lies before the window of the sequence's first token may be NONE


@dataclass(frozen=True)
class Router:
    """A token takes the experts with the highest logits, a tie going to the lowest index."""

    renormalized: bool  # whether the weights are a softmax over the chosen experts, or over all
    expert_scales: Tensor | None = None  # float32 [experts]; they multiply the weights


@dataclass(frozen=True)
class Routes:
    """Each of a token's experts gets a copy of its row. The copies are grouped by expert.

    There is room for min(experts, tokens * chosen) groups.
    """

    places: Tensor  # [tokens, chosen] the rows of the copies, best expert first; NONE in padding
    weights: Tensor  # float32 [tokens, chosen]
    experts: Tensor  # [groups] those in use, ascending, then NONE
    starts: Tensor  # [groups + 1] each group's first row; an unused group has no rows


@dataclass(frozen=True)
class Stack:
    """The matrices of consecutive experts, each with its outputs and biases padded to STACK_ALIGNMENT."""

    matrix: Matrix
    experts: range


@dataclass(frozen=True)
class LowRank:
    """What each adapter on the device adds to a linear layer's output: scale * x @ a.T @ b."""

    a: Tensor  # [adapters, max rank, inputs], in the activations' type. Past its rank it holds anything.
    b: Tensor  # [adapters, max rank, outputs]
    ranks: Tensor  # [adapters]; 0 for one that leaves this layer alone
    scales: Tensor  # float32 [adapters]


@dataclass(frozen=True)
class AdapterBlocks:
    """The rows of a step that have an adapter, grouped by it."""

    adapters: Tensor  # [blocks]; NONE in padding
    rows: Tensor  # [blocks, ADAPTER_BLOCK]; a block that is not full ends with NONE


@dataclass(frozen=True)
class DeltaRule:
    """One layer's gated delta rule. `reference.delta_rule` has the formulas.

    A row of its input holds the query, key and value heads, which are the convolution's channels. Then come
    each value head's logit of beta, and then each one's time step.
    """

    key_heads: int
    value_heads: int  # a multiple of key_heads
    key_size: int
    value_size: int
    alternating: bool  # whether value head h has the key head h % key_heads; else neighbours share one
    taps: Tensor  # float32 [CONVOLUTION_TOKENS, channels], the oldest token's first
    decay_rates: Tensor  # float32 [value_heads]
    step_biases: Tensor  # float32 [value_heads]

    @cached_property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True)
class StateCache:
    """One layer's recurrent states, as `Kernels.state_cache` laid them out. Unwritten cells hold anything."""

    recent: Tensor  # float32 [cells, CONVOLUTION_TOKENS - 1, channels]: the convolution's latest inputs
    memory: Tensor  # float32 [cells, value_heads, ...]


@dataclass(frozen=True)
class StateMoves:
    """Which cells a step's sequences load their states from, and save them to.

    A sequence may save to the cell that it loads only if no other loads it. No cell is saved to twice.
    """

    token_starts: Tensor  # as in `Batch`
    loads: Tensor  # [sequences]; NONE for the empty state
    saves: Tensor  # [tokens] the cell for the state after each token, or NONE


@dataclass(frozen=True)
class Rows:
    """The positions at which a token is chosen, one for each row of logits."""

    sources: Tensor  # [rows] the token of the batch that gave the logits, each once; NONE in padding
    slots: Tensor  # [rows]; NONE in padding
    positions: Tensor  # [rows] in the reply, drafts included
    drafts: Tensor  # [rows, any] the uncommitted tokens just before the position, oldest first, then NONE
    forced: Tensor  # [rows] the token to take whatever is banned, or NONE
    logprobs: Tensor  # [rows] how many alternatives to report, or NONE for no logprobs at all
    # [rows] 0 for logprobs of the raw logits. 1 for those of the distribution that the token is drawn from,
    # in which a forced or greedy token is certain.
    processed: Tensor
    ban_starts: Tensor  # [rows] where the row's bitmask begins in `bans`, or NONE
    bans: Tensor  # [any] bit t % 32 of word t // 32 bans token t


@dataclass(frozen=True)
class Commits:
    """Reply tokens that the slot tables do not hold yet. A slot may have several."""

    slots: Tensor  # [entries]; NONE in padding
    indexes: Tensor  # [entries] in `SlotTables.history`
    tokens: Tensor  # [entries]


class Real(IntEnum):
    """The columns of `SlotTables.reals`."""

    TEMPERATURE = 0  # 0 is greedy
    TOP_P = 1
    LOG_MIN_P = 2  # -inf is off
    REPETITION = 3
    FREQUENCY = 4
    PRESENCE = 5


class Whole(IntEnum):
    """The columns of `SlotTables.wholes`."""

    TOP_K = 0  # 0 is off
    KEY_LOW = 1  # of the noise, as the bits of two unsigned words
    KEY_HIGH = 2
    BIAS_ROW = 3  # or NONE
    PROMPT_LENGTH = 4
    WATERMARKING = 5  # 0 or 1


@dataclass(frozen=True)
class SlotTables:
    """All that the sampler knows of each sequence. Logits past `vocabulary` are never chosen."""

    reals: Tensor  # float32 [slots, len(Real)]
    wholes: Tensor  # [slots, len(Whole)]
    history: Tensor  # [slots, context] prompt, then reply; stale past the committed tokens
    counts: Tensor  # [slots, vocabulary] of reply tokens
    in_prompt: Tensor  # [slots, ceil(vocabulary / 32)] bitmask of prompt tokens that count as repeated
    biases: Tensor  # float32 [bias rows, vocabulary]; -inf is a ban

    @property
    def vocabulary(self) -> int:
        return self.counts.shape[1]


@dataclass(frozen=True, repr=False)  # the keys are secret
class Watermark:
    keys: tuple[int, int]  # 64 bits each
    second_key_below: int  # up to 2**32: the second key marks a position whose routing word is below this
    width: int  # of a context, at most 64
    pad: bool  # whether the first `width` positions are marked too
    history: int  # how many earlier positions are searched for the same context; 0 for none
    search_prompt: bool


@dataclass(frozen=True)
class Samples:
    """The results for each row. The last four are written only where the row asks for them."""

    tokens: Tensor  # [rows] a token, NO_TOKEN_LEFT or NOT_FINITE
    marked: Tensor  # [rows] 1 if a watermark key drew it, else 0
    logprobs: Tensor  # float32 [rows]
    ranks: Tensor  # [rows] 1 + the number of strictly likelier tokens
    top_tokens: Tensor  # [rows, TOP_LOGPROBS] likeliest first, a tie by lowest id; NONE if no more can occur
    top_logprobs: Tensor  # float32 [rows, TOP_LOGPROBS]; unwritten beside NONE
