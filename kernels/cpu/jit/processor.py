"""The instructions of the processor that Numba compiles for. They choose the code, and never its bits."""

from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")  # NUMBA_CPU_FEATURES overrides it

AVX2 = "+avx2" in _FEATURES
AVX512 = "+avx512bw" in _FEATURES
AVX_VNNI = "+avxvnni" in _FEATURES
AVX512_VNNI = "+avx512vnni" in _FEATURES
BYTE_DOT = AVX_VNNI or AVX512_VNNI
BFLOAT16_DOT = "+avx512bf16" in _FEATURES
