"""What the kernels take: weights, a step's inputs, the slot tables and the sampler's results.

Index tensors are int32. Only the last dimension of a tensor is sure to be contiguous. An entry of
`NONE` marks padding or absence, and padding never affects a real entry's result.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from torch import Tensor

from sameseed.kernels.quantized import Coding

PAGE_TOKENS = 16
MAX_HEAD_SIZE = 256
TOP_LOGPROBS = 20
NONE = -1

# In `Samples.tokens`, in place of a token.
NO_TOKEN_LEFT = -1
NOT_FINITE = -2

# Penalised logits are clamped to this, so that dividing by any temperature stays finite.
LOGIT_LIMIT = 1e30

Activation = Literal["silu", "gelu_tanh"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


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
    rotation: Tensor | None = None  # float32 [positions, head_size]: cosines, then sines
    query_norm: Norm | None = None  # RMS, over each head, before the rotation
    key_norm: Norm | None = None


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
    pages: Tensor  # [any]


@dataclass(frozen=True)
class Rows:
    """The positions at which a token is chosen, one for each row of logits."""

    sources: Tensor  # [rows] the token of the batch that gave the logits, each once; NONE in padding
    slots: Tensor  # [rows]; NONE in padding
    positions: Tensor  # [rows] in the reply, drafts included
    drafts: Tensor  # [rows, any] the uncommitted tokens just before the position, oldest first, then NONE
    forced: Tensor  # [rows] the token to take whatever is banned, or NONE
    logprobs: Tensor  # [rows] how many alternatives to report, or NONE for no logprobs at all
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
    top_tokens: Tensor  # [rows, TOP_LOGPROBS] likeliest first, a tie by lowest id
    top_logprobs: Tensor  # float32 [rows, TOP_LOGPROBS]
