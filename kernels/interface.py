"""The operations of a step. `reference` defines their results; `cpu` and `gpu` serve them.

The serving kernels are batch-invariant: each output element is summed in an order that depends only on
the weight's shape, or in attention on absolute key positions. Results go to `out`, so that a step
allocates nothing and can be captured once and replayed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from sameseed.kernels.operands import (
    Activation,
    AdapterBlocks,
    Attention,
    Batch,
    Commits,
    DeltaRule,
    KVCache,
    LowRank,
    Matrix,
    Norm,
    Router,
    Routes,
    Rows,
    Samples,
    SlotTables,
    Stack,
    StateCache,
    StateMoves,
    Watermark,
)
from sameseed.kernels.quantized import Weight
from sameseed.kernels.rounding import Rounding

KernelCalls = Callable[[], None]  # a function that only calls kernels


class Kernels(ABC):
    device: torch.device
    arithmetic: str  # identifies everything that can change a result's bits, for the fingerprint
    rounding: Rounding = "float32"  # of a matmul's float32 inputs; int8 applies only to integer-coded weights

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The residual stream and the logits are float32 whatever this is."""
        return torch.float32

    def cache_dtype(self, activations: torch.dtype) -> torch.dtype:
        return activations if self.rounding == "float32" else torch.float16

    def run(self, calls: KernelCalls) -> None:
        """Run `calls` once. A kernel set may gather them into one launch."""
        calls()

    def capture(self, calls: KernelCalls) -> KernelCalls:
        """Return a cheaper way to repeat `calls` on the same tensors. Capturing may itself run it."""
        return calls

    def in_order(self, call: Callable[[], object]) -> None:
        """Make a call of torch between the kernels before and after it, in every replay too."""
        call()

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Lay out an [outputs, inputs] weight on the device. A quantized one stays quantized."""

    @abstractmethod
    def kv_cache(self, pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache: ...

    @abstractmethod
    def state_cache(self, cells: int, rule: DeltaRule) -> StateCache: ...

    @abstractmethod
    def embed(self, ids: Tensor, table: Matrix, out: Tensor, scale: float = 1.0, add: bool = False) -> None:
        """Set each row of `out` to, or with `add` raise it by, `scale` times its id's row of the table."""

    @abstractmethod
    def norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, sources: Tensor | None = None
    ) -> None:
        """Add `add` to `x` in place, then normalize `x` into `out`, which may be `x`.

        With `sources`, only those rows are touched, and row i of `out` comes from row `sources[i]`.
        """

    @abstractmethod
    def scale(self, x: Tensor, factor: float, out: Tensor, add: Tensor | None = None) -> None:
        """Add `add` to `x` in place, then set `out`, which may be `x`, to factor * x."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        """out = x @ weight.T + bias"""

    @abstractmethod
    def adapt(self, x: Tensor, update: LowRank, blocks: AdapterBlocks, out: Tensor) -> None:
        """Add its adapter's update to each row of `out` that is in a block. The others keep their bits."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, out: Tensor, times: Tensor | None = None) -> None:
        """out = f(x) * times. `out` may be either."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """logits = cap * tanh(logits / cap)"""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
        """Normalize and rotate the queries in place, do the same to the keys, and cache keys and values.

        If `qkv` holds only queries, nothing is cached.

        If a value is not finite, serving kernels cache zero for it and NaN for its key. Then only the queries
        that attend to it become NaN. A cached NaN value would reach masked queries too, as 0 * NaN is NaN.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache, out: Tensor) -> None:
        """Causal attention of the queries in `qkv` over the cache, which holds this step's keys too."""

    @abstractmethod
    def delta_rule(
        self, x: Tensor, rule: DeltaRule, moves: StateMoves, cache: StateCache, out: Tensor
    ) -> None:
        """The convolution and the recurrence, token by token. `x` may be overwritten."""

    @abstractmethod
    def dispatch(
        self, x: Tensor, logits: Tensor, router: Router, tokens: Tensor, routes: Routes, out: Tensor
    ) -> None:
        """Fill in `routes`, and copy the rows of `x` to their places in `out`.

        The rows from `tokens[0]` on are padding. Even logits that are NaN choose distinct, real experts.
        """

    @abstractmethod
    def expert_matmul(self, x: Tensor, stack: Stack, routes: Routes, out: Tensor) -> None:
        """Multiply each group of rows by its expert's matrix, if the stack has it. No other is read."""

    @abstractmethod
    def combine(
        self, x: Tensor, routes: Routes, out: Tensor, shared: Tensor | None = None, gate: Tensor | None = None
    ) -> None:
        """out = sigmoid(gate) * shared + each token's weighted rows of `x`, added best expert first.

        `gate` is float32 [tokens, 1], and `shared` may be `out`.
        """

    @abstractmethod
    def commit(self, commits: Commits, tables: SlotTables) -> None:
        """Append tokens to the slots' history, and count them for the penalties."""

    @abstractmethod
    def sample(
        self, logits: Tensor, rows: Rows, tables: SlotTables, watermark: Watermark | None, out: Samples
    ) -> None:
        """Choose each row's token and report its logprobs. Neither the logits nor the tables change."""
