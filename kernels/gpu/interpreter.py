"""Makes Triton's interpreter (TRITON_INTERPRET=1) fit to stand in for a card."""

import dataclasses
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from sameseed.kernels.gpu.launch import Card
from sameseed.kernels.gpu.quantized import instructions

# So few processors that toy sizes reach every choice of tile.
INTERPRETER = Card("interpreter", processors=2, shared_memory=227 << 10)

_patch_and_call = InterpretedFunction.__call__
_splat = interpreter_builder.create_splat
_called: set[InterpretedFunction] = set()


def prepare_interpreter() -> None:
    interpreter_builder.create_dot = ordered_dot
    interpreter_builder.create_splat = splat
    interpreter_builder.create_inline_asm = execute
    # The overflow checks triple the cost of integer arithmetic, and are reported only in debug mode.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    InterpretedFunction.__call__ = call_helper


def call_helper(helper: InterpretedFunction, *arguments: Any, **options: Any) -> Any:
    """The interpreter spends a third of its time patching Triton on each call of a helper. Once is enough."""
    if helper in _called:
        return helper.rewrite()(*arguments, **options)
    _called.add(helper)
    return _patch_and_call(helper, *arguments, **options)


def splat(block: tl.block_type, scalar: TensorHandle) -> TensorHandle:
    """The interpreter gives a comparison the type of its operands, and would spread it as that type."""
    return _splat(block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar)


def ordered_dot(left: TensorHandle, right: TensorHandle, start: TensorHandle, *_: Any) -> TensorHandle:
    """Sum along K in order. NumPy's own product gives a row different bits in different places."""
    total = start.data.copy()
    for column, row in zip(widened(left).T, widened(right), strict=True):
        total += column[:, None] * row
    return TensorHandle(total, start.dtype.scalar)


def widened(operand: TensorHandle) -> Any:
    if operand.dtype.scalar == tl.bfloat16:  # held as its bits, which NumPy would multiply as integers
        return (operand.data.astype(np.uint32) << 16).view(np.float32)
    return operand.data.astype(np.float32)


def execute(text: str, _constraints: str, operands: list[TensorHandle], *_: Any) -> SimpleNamespace:
    """Inline assembly, which the interpreter lacks."""
    words = INSTRUCTIONS[text](*(np.array(operand.data, order="C") for operand in operands))
    return SimpleNamespace(get_result=lambda _: TensorHandle(words, tl.int32))


def permute(low: Any, high: Any, choices: Any) -> Any:
    nibbles = choices[..., None] >> np.arange(0, 16, 4) & 15
    return np.take_along_axis(np.stack([low, high], -1).view(np.uint8), nibbles, -1).view(np.int32)[..., 0]


def fma_of_halves(dtype: torch.dtype, *words: Any) -> Any:
    a, b, c = (torch.from_numpy(word).view(dtype).double() for word in words)
    return (a * b + c).to(dtype).view(torch.int32).numpy()


def twice(dtype: torch.dtype, value: Any) -> Any:
    return torch.from_numpy(value).to(dtype).repeat_interleave(2, -1).view(torch.int32).numpy()


INSTRUCTIONS: dict[str, Any] = {
    instructions.PERMUTE.value: permute,
    instructions.AND_OR.value: lambda a, b, c: a & b | c,
    instructions.FMA_FLOAT16.value: partial(fma_of_halves, torch.float16),
    instructions.FMA_BFLOAT16.value: partial(fma_of_halves, torch.bfloat16),
    instructions.TWICE_FLOAT16.value: partial(twice, torch.float16),
    instructions.TWICE_BFLOAT16.value: partial(twice, torch.bfloat16),
}
