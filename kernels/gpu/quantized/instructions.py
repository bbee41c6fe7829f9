"""Single instructions. Most work on 32-bit words, which the compiler would take apart by halves or bytes."""

import triton
import triton.language as tl

PERMUTE = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
AND_OR = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xEA;")  # the truth table of a & b | c
FMA_FLOAT16 = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")
FMA_BFLOAT16 = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
TWICE_FLOAT16 = tl.constexpr("cvt.rn.f16x2.f32 $0, $1, $1;")
TWICE_BFLOAT16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $1, $1;")
AWAIT_MULTIPLIES = tl.constexpr("wgmma.wait_group.sync.aligned 0; // $0")  # Triton insists on a result


@triton.jit
def await_multiplies() -> None:
    """Hopper's tensor cores work in the background, until this."""
    tl.inline_asm_elementwise(AWAIT_MULTIPLIES, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def execute(TEXT: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@triton.jit
def chosen_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Each of the four low nibbles of `choices`, which must be below 8, picks one of the eight bytes."""
    return execute(PERMUTE, low, high, choices)


@triton.jit
def masked_into(bits: tl.tensor, mask: tl.tensor, base: tl.tensor) -> tl.tensor:
    return execute(AND_OR, bits, mask, base)


@triton.jit
def fma_of_halves(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """a * b + c, in each half of the words."""
    return execute(FMA_BFLOAT16 if tl.bfloat16 == DTYPE else FMA_FLOAT16, a, b, c)


@triton.jit
def twice(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A word with a float32 value rounded into both halves."""
    TEXT: tl.constexpr = TWICE_BFLOAT16 if tl.bfloat16 == DTYPE else TWICE_FLOAT16
    return tl.inline_asm_elementwise(TEXT, "=r,f", [value], tl.int32, is_pure=True, pack=1)


@triton.jit
def filled(like: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """Words with the bits of an unsigned constant."""
    return tl.full(like.shape, (WORD ^ (1 << 31)) - (1 << 31), tl.int32)
