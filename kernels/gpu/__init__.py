"""The kernels in Triton, for NVIDIA cards from Ampere on."""

import torch
import triton
from torch import Tensor

from sameseed.kernels.gpu import attention as paged
from sameseed.kernels.gpu import delta_rule, pointwise, rotary, sampler
from sameseed.kernels.gpu.adapters import adapt
from sameseed.kernels.gpu.commit import commit
from sameseed.kernels.gpu.experts.combine import combine
from sameseed.kernels.gpu.experts.dispatch import dispatch
from sameseed.kernels.gpu.experts.matmul import ExpertMatmul
from sameseed.kernels.gpu.graphs import Graphs
from sameseed.kernels.gpu.launch import Card
from sameseed.kernels.gpu.matmul import Matmul
from sameseed.kernels.gpu.norm import normalize
from sameseed.kernels.gpu.quantized import layout
from sameseed.kernels.gpu.quantized.embed import embed_codes
from sameseed.kernels.gpu.quantized.matmul import QuantizedMatmul
from sameseed.kernels.interface import KernelCalls, Kernels
from sameseed.kernels.operands import (
    PAGE_TOKENS,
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
from sameseed.kernels.quantized import Quantized, Weight

ARITHMETIC_VERSION = 1  # raise it with any change that could move a bit of a result


class TritonKernels(Kernels):
    def __init__(self, device: str, card: Card | None = None) -> None:
        """`device` is "cuda" for the current GPU. `card` describes an absent one, to compile for."""
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device)
        self.card = card or card_at(self.device)
        self.arithmetic = f"gpu-{ARITHMETIC_VERSION} triton-{triton.__version__} {self.card.architecture}"
        self._matmul = Matmul(self.card)
        self._quantized_matmul = QuantizedMatmul(self.card)
        self._expert_matmul = ExpertMatmul(self.card)
        self._graphs = Graphs()

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def capture(self, calls: KernelCalls) -> KernelCalls:
        return self._graphs.capture(calls) if self.device.type == "cuda" else calls

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, torch.float32)
        if isinstance(weight, Quantized):
            return layout.pack(weight, bias, self.device)
        return Matrix(weight.to(self.device).contiguous(), weight.shape[0], weight.shape[1], bias)

    def kv_cache(self, pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVCache:
        """One head's share of a page is contiguous, since a program reads one head."""
        shape = (pages, kv_heads, PAGE_TOKENS, head_size)
        return KVCache(*(torch.empty(shape, dtype=dtype, device=self.device) for _ in range(2)))

    def state_cache(self, cells: int, rule: DeltaRule) -> StateCache:
        return delta_rule.state_cache(cells, rule, self.device)

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, scale: float = 1.0, add: bool = False) -> None:
        (embed_codes if table.coding else pointwise.embed)(ids, table, out, scale, add)

    def norm(
        self, x: Tensor, norm: Norm, out: Tensor, add: Tensor | None = None, sources: Tensor | None = None
    ) -> None:
        normalize(x, norm, out, add, sources)

    def scale(self, x: Tensor, factor: float, out: Tensor, add: Tensor | None = None) -> None:
        pointwise.scale(x, factor, out, add)

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        (self._quantized_matmul if weight.coding else self._matmul)(x, weight, out)

    def adapt(self, x: Tensor, update: LowRank, blocks: AdapterBlocks, out: Tensor) -> None:
        adapt(x, update, blocks, out)

    def activate(self, x: Tensor, activation: Activation, out: Tensor, times: Tensor | None = None) -> None:
        pointwise.activate(x, activation, out, times)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        pointwise.soft_cap(logits, cap)

    def rotate_and_store(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache) -> None:
        rotary.rotate_and_store(qkv, attention, batch, cache)

    def attend(self, qkv: Tensor, attention: Attention, batch: Batch, cache: KVCache, out: Tensor) -> None:
        paged.attend(qkv, attention, batch, cache, out, self.card)

    def delta_rule(
        self, x: Tensor, rule: DeltaRule, moves: StateMoves, cache: StateCache, out: Tensor
    ) -> None:
        delta_rule.delta_rule(x, rule, moves, cache, out)

    def dispatch(
        self, x: Tensor, logits: Tensor, router: Router, tokens: Tensor, routes: Routes, out: Tensor
    ) -> None:
        dispatch(x, logits, router, tokens, routes, out)

    def expert_matmul(self, x: Tensor, stack: Stack, routes: Routes, out: Tensor) -> None:
        self._expert_matmul(x, stack, routes, out)

    def combine(
        self, x: Tensor, routes: Routes, out: Tensor, shared: Tensor | None = None, gate: Tensor | None = None
    ) -> None:
        combine(x, routes, out, shared, gate)

    def commit(self, commits: Commits, tables: SlotTables) -> None:
        commit(commits, tables)

    def sample(
        self, logits: Tensor, rows: Rows, tables: SlotTables, watermark: Watermark | None, out: Samples
    ) -> None:
        sampler.sample(logits, rows, tables, watermark, out)


def card_at(device: torch.device) -> Card:
    if triton.knobs.runtime.interpret != (device.type == "cpu"):
        raise ValueError("the triton kernels run on cuda, or with TRITON_INTERPRET=1 only on the cpu")
    if device.type == "cpu":
        from sameseed.kernels.gpu.interpreter import INTERPRETER, prepare_interpreter

        prepare_interpreter()
        return INTERPRETER
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if capability >= (10, 0) and triton.__version__.startswith("3.6."):  # it omits an async-proxy fence there
        raise ValueError(f"Triton {triton.__version__} miscompiles for a {name}: install Triton 3.7 or later")
    if torch.version.hip or capability < (8, 0):
        raise ValueError(f"the triton kernels need an NVIDIA card from Ampere on, and this is a {name}")
    return Card.current()
