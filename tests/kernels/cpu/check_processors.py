"""The kernels compiled for other processors than this one. `make test-processors` runs these, since each
compiles everything again.
"""

import os
import subprocess
import sys

import pytest
from llvmlite.binding import get_host_cpu_features

from harness.servers import ROOT

AVX2 = "avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl"
PROCESSORS = {
    "AVX2": (AVX2, ["vpmaddubsw", "vpsignb"]),
    "AVX-VNNI": (f"{AVX2} avxvnni", ["{vex}\tvpdpbusd"]),
    "AVX-512 VNNI": (f"{AVX512} avx512vnni", ["vpdpbusd"]),
    "AVX-512 bfloat16": (f"{AVX512} avx512vnni avx512bf16", ["vpdpbusd", "vdpbf16ps"]),
}
PRINT_MACHINE_CODE = """
import torch
from sameseed.kernels.cpu.jit.launch import compiled
from sameseed.kernels.cpu.matmul import bfloat16, int8
for kernel in (int8.matmul, bfloat16.matmul):
    print(compiled(kernel, torch.float32).code._library.get_asm_str())
"""


def run_as(features, *arguments, **variables):
    enabled = ",".join(f"+{feature}" for feature in features.split())
    environment = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": enabled} | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(("features", "instructions"), PROCESSORS.values(), ids=PROCESSORS)
def test_a_processors_own_instructions_are_used(features, instructions, tmp_path):
    code = run_as(features, "-c", PRINT_MACHINE_CODE, NUMBA_CACHE_DIR=str(tmp_path))
    assert [instruction for instruction in instructions if instruction not in code] == []


@pytest.mark.parametrize("features", ["avx f16c", AVX2], ids=["no special instruction", "AVX2"])
def test_an_older_processor_gives_the_pinned_bits(features):
    """`make test` checks this processor's own."""
    assert all(get_host_cpu_features()[feature] for feature in features.split())
    run_as(features, "-m", "pytest", "-q", "-pno:cacheprovider", "tests/workers/test_arithmetic.py")
