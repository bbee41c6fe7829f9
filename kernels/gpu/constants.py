"""The shared constants, wrapped so that a kernel may read them."""

from triton.language import constexpr

from sameseed.kernels import operands, philox
from sameseed.kernels.operands import Real, Whole

INFINITY = constexpr(float("inf"))

NONE = constexpr(operands.NONE)
ADAPTER_BLOCK = constexpr(operands.ADAPTER_BLOCK)
PAGE_TOKENS = constexpr(operands.PAGE_TOKENS)
CONVOLUTION_TOKENS = constexpr(operands.CONVOLUTION_TOKENS)
UNIT_LENGTH_EPS = constexpr(operands.UNIT_LENGTH_EPS)
SWIGLU_ALPHA = constexpr(operands.SWIGLU_ALPHA)
SWIGLU_LIMIT = constexpr(operands.SWIGLU_LIMIT)
TOP_LOGPROBS = constexpr(operands.TOP_LOGPROBS)
NO_TOKEN_LEFT = constexpr(operands.NO_TOKEN_LEFT)
NOT_FINITE = constexpr(operands.NOT_FINITE)
LOGIT_LIMIT = constexpr(operands.LOGIT_LIMIT)

TEMPERATURE = constexpr(Real.TEMPERATURE.value)
TOP_P = constexpr(Real.TOP_P.value)
LOG_MIN_P = constexpr(Real.LOG_MIN_P.value)
REPETITION = constexpr(Real.REPETITION.value)
FREQUENCY = constexpr(Real.FREQUENCY.value)
PRESENCE = constexpr(Real.PRESENCE.value)

TOP_K = constexpr(Whole.TOP_K.value)
KEY_LOW = constexpr(Whole.KEY_LOW.value)
KEY_HIGH = constexpr(Whole.KEY_HIGH.value)
BIAS_ROW = constexpr(Whole.BIAS_ROW.value)
PROMPT_LENGTH = constexpr(Whole.PROMPT_LENGTH.value)
WATERMARKING = constexpr(Whole.WATERMARKING.value)

DRAW = constexpr(philox.DRAW)
ROUTE = constexpr(philox.ROUTE)
CONTEXT_TAG = constexpr(philox.CONTEXT_TAG)
TOKEN_TAG = constexpr(philox.TOKEN_TAG)
