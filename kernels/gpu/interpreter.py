"""Makes Triton's interpreter (TRITON_INTERPRET=1) fit to stand in for a card."""

import dataclasses
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from sameseed.kernels.gpu.launch import Card

# So few processors that toy sizes reach every choice of tile.
INTERPRETER = Card("interpreter", processors=2, shared_memory=227 << 10)


def prepare_interpreter() -> None:
    interpreter_builder.create_dot = ordered_dot
    # The overflow checks triple the cost of integer arithmetic, and are reported only in debug mode.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)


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
