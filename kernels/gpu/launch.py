"""How a kernel is declared, so that neither its bits nor its machine code depend on a step."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

Body = Callable[..., None]

# Left to itself, the assembler may spill in order to fit more programs than shared memory has room for.
ALL_REGISTERS = 255


@dataclass(frozen=True)
class Card:
    """What tiles are chosen by. Only the architecture may change a result."""

    architecture: str
    processors: int
    shared_memory: int  # the most bytes that one program may use

    @classmethod
    def current(cls) -> "Card":
        major, minor = torch.cuda.get_device_capability()
        limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        return cls(f"sm_{major}{minor}", limits["multiprocessor_count"], limits["max_shared_mem"])


class Kernel:
    """A Triton kernel, launched as `kernel[grid](...)`.

    Triton compiles again whenever a pointer's alignment changes, or an integer becomes 1 or a multiple
    of 16. Here it may look only at the `steady` arguments, which are the same in every step.

    An `early` kernel is launched while the one before it still runs, and must begin with `await_inputs()`.
    """

    def __init__(self, body: Body, steady: Collection[str], warps: int, early: bool) -> None:
        parameters = inspect.signature(body).parameters.values()
        varying = [p.name for p in parameters if p.name not in steady and p.annotation is not tl.constexpr]
        self.function = triton.jit(body, do_not_specialize=varying)
        self.warps, self.early = warps, early

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        return partial(
            self.function[grid],
            num_warps=self.warps,
            launch_pdl=self.early and launches_early(),
            enable_fp_fusion=False,  # or the compiler may round one expression differently in two places
        )


def kernel(*, steady: Collection[str] = (), warps: int = 4, early: bool = False) -> Callable[[Body], Kernel]:
    return partial(Kernel, steady=steady, warps=warps, early=early)


@triton.constexpr_function
def launches_early() -> bool:
    """Whether the card has CUDA's programmatic dependent launch, which came with Hopper."""
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9)


@triton.constexpr_function
def is_hopper() -> bool:
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9) and not cuda_capability_geq(10)


@triton.jit
def await_inputs() -> None:
    """Wait until the kernel before has finished, then let the next one get ready."""
    if launches_early():
        gdc_wait()
        gdc_launch_dependents()


def stride_of(rows: torch.Tensor | None) -> int:
    return 0 if rows is None else rows.stride(0)


def tiles_in(size: int, tile: int) -> int:
    return -(-size // tile)


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
