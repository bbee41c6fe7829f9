"""What can be seen of the machine code without a GPU.

Compiling takes minutes, so these are left to `make test-compilation` and `make test-older-tritons`.
"""

import re
import sys
from dataclasses import replace

import pytest
import torch
import triton

from harness.model_kinds import KINDS, Mxfp4Experts, as_mxfp4
from harness.synthetic import QWEN3_TOKENS, WATERMARK, batch_for
from sameseed.kernels import gpu
from sameseed.kernels.gpu.launch import Card, Kernel
from sameseed.kernels.gpu.quantized import matmul as quantized_matmul
from sameseed.kernels.operands import MAX_HEAD_SIZE, Attention
from sameseed.workers.check.adapters import AdapterTrial
from sameseed.workers.check.attention import SinkTrial, WindowTrial
from sameseed.workers.check.delta_rule import DeltaRuleTrial
from sameseed.workers.check.experts import ExpertsTrial, QuantizedExpertsTrial
from sameseed.workers.check.layers import ActivateTrial, EmbedTrial, MatmulTrial, NormTrial
from sameseed.workers.check.trial import TrialShape
from sameseed.workers.running.runner import Runner
from sameseed.workers.scheduling.sizes import Sizes
from tests.kernels.gpu.forms import FORMS, random_matrix
from tests.kernels.gpu.machine_code import (
    most_multiplies_in_flight,
    operands_overwritten,
    spills_in_a_loop,
    stack_bytes,
)
from tests.kernels.gpu.support import (
    FourBitShapes,
    ShapesOnly,
    absent_card,
    qwen_without_weights,
    without_weights,
)

CARD_OF_24_GB = 99 << 10
H100 = 227 << 10
MATMULS = ("multiply", "multiply_quantized", "multiply_experts")
TENSOR_CORES = {80: "mma.sync.aligned.m16n8k16", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
SIZES = Sizes(context=16, slots=2, pages=2, step_tokens=2)


class Mxfp4Shapes(FourBitShapes):
    def take(self, name, *shape):
        if ".experts." not in name or len(shape) != 2:
            return ShapesOnly.take(self, name, *shape)
        return as_mxfp4(super().take(name, *shape))


def compile_models(capability, shared_memory):
    """Qwen3-8B, dense and in 4 bits, and each other kind of model."""
    kernels = gpu.TritonKernels("meta", Card(f"sm_{capability}", 132, shared_memory))
    with absent_card(capability) as compiled:
        dense = qwen_without_weights(kernels, layers=2, logit_cap=30.0)
        Runner(dense, SIZES, QWEN3_TOKENS, WATERMARK)._predict_and_sample(2)
        Runner(dense, SIZES, QWEN3_TOKENS, WATERMARK)._read(tokens=2, sequences=2, adapted=True)
        decoders = [dense, qwen_without_weights(kernels, layers=2, weights=FourBitShapes())]
        for kind in KINDS.values():
            weights = Mxfp4Shapes() if kind.weights is Mxfp4Experts else ShapesOnly()
            decoders.append(without_weights(kernels, kind.full, weights))
        for decoder in decoders:
            Runner(decoder, SIZES, QWEN3_TOKENS, WATERMARK)._read(tokens=2, sequences=2)
    return list(compiled.values())


def constant(kernel, name):
    """The value of a constexpr argument, if the kernel has it."""
    names = kernel.src.fn.arg_names
    return kernel.src.constants[(names.index(name),)] if name in names else None


def is_quantized(kernel):
    return kernel.name == "multiply_quantized" or constant(kernel, "QUANTIZED")


def has_ragged_outputs(kernel):
    """Triton notes which arguments are multiples of 16."""
    return kernel.name in MATMULS and not kernel.src.attrs.get((kernel.src.fn.arg_names.index("outputs"),))


def fetches_all_ahead(kernel):
    """Whether the last loop waits for no load."""
    code = kernel.asm["ttgir"]
    return "tt.load" not in code[code.rindex("scf.for") : code.rindex("scf.yield")]


def unpacks_in_registers(kernel):
    """Whether the main loop fetches all ahead, and writes nothing to shared memory itself."""
    ptx = kernel.asm["ptx"]
    multiplying = ptx[ptx.index("cp.async.wait_group") : max(map(ptx.rfind, TENSOR_CORES.values()))]
    return fetches_all_ahead(kernel) and not re.search(r"st\.shared|stmatrix", multiplying)


def assert_multiplies_overlap_safely(kernel):
    """8 multiplies are one round of the quantized matmul, or two of the dense one."""
    assert most_multiplies_in_flight(kernel) >= (8 if kernel.name in MATMULS else 4), kernel.name
    assert not operands_overwritten(kernel), kernel.name


def declared_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith(gpu.__name__)]
    return {name for module in modules for name, value in vars(module).items() if isinstance(value, Kernel)}


CARDS = [(80, CARD_OF_24_GB), (90, CARD_OF_24_GB), (90, H100)]
if not triton.__version__.startswith("3.6."):  # which is refused on Blackwell
    CARDS.append((100, H100))


@pytest.mark.parametrize(("capability", "shared_memory"), CARDS)
def test_every_kernel_compiles_at_the_shapes_of_real_models(capability, shared_memory):
    compiled = compile_models(capability, shared_memory)
    assert {kernel.name for kernel in compiled} == declared_kernels()
    for kernel in compiled:
        assert kernel.metadata.shared <= shared_memory, kernel.name
        assert not kernel.metadata.enable_fp_fusion, kernel.name
        if kernel.name == "draw_tile":
            assert "lg2.approx" not in kernel.asm["ptx"], "its error near 1 would spoil the noise's tail"
        if kernel.name == "recur_slice":
            assert fetches_all_ahead(kernel)
            assert stack_bytes(kernel) == 0
        if is_quantized(kernel) and capability < 100:
            assert unpacks_in_registers(kernel), kernel.name
        if kernel.name in (*MATMULS, "attend_parts"):
            assert_suits_the_tensor_cores(kernel, capability)
    # Ampere's tensor cores take each thread's inputs in runs, whose length sets the order of the sum.
    for name in MATMULS:
        tiles = "".join(
            kernel.asm["ttgir"] for kernel in compiled if kernel.name == name and is_quantized(kernel)
        )
        assert len(set(re.findall(r"kWidth = \d+", tiles))) <= 1, name


def assert_suits_the_tensor_cores(kernel, capability):
    head_size, ptx = constant(kernel, "SIZE") or 0, kernel.asm["ptx"]
    # Blackwell sums outside the registers, and spills a few as it stores the largest tile.
    if capability == 100 or head_size >= 256:
        assert stack_bytes(kernel) <= 256, kernel.name
    elif stack_bytes(kernel):  # such as a router's 513 outputs, which are stored one at a time
        assert has_ragged_outputs(kernel), kernel.name
        assert not spills_in_a_loop(kernel), kernel.name
    assert "cp.async.cg" in ptx, f"{kernel.name} does not fetch ahead, 16 bytes at a time"
    # One instruction for every tile, or the batch would choose the arithmetic. The largest heads have a
    # single tile, of too few rows for the newer instructions.
    generation = 80 if head_size == MAX_HEAD_SIZE else capability
    assert {name for name in TENSOR_CORES.values() if name in ptx} == {TENSOR_CORES[generation]}, kernel.name
    if generation == 90:
        assert_multiplies_overlap_safely(kernel)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("form", list(FORMS)[1:])  # Qwen has the first
def test_each_quantized_form_compiles_at_ragged_sizes(form, capability):
    kernels = gpu.TritonKernels("meta", Card(f"sm_{capability}", 132, CARD_OF_24_GB))
    weight = kernels.pack(random_matrix(form, 21, 304), torch.empty(21, device="meta"))
    dtype = torch.float16 if capability == 80 else torch.bfloat16
    x, out = (torch.empty(1, width, dtype=dtype, device="meta") for width in (304, 21))
    with absent_card(capability) as compiled:
        quantized_matmul.launch(x, weight, out, quantized_matmul.tiles_for(kernels.card, dtype, weight)[0])
    [kernel] = compiled.values()
    assert kernel.metadata.shared <= CARD_OF_24_GB
    assert stack_bytes(kernel) == 0
    assert unpacks_in_registers(kernel)
    if capability == 90:
        assert_multiplies_overlap_safely(kernel)


@pytest.mark.parametrize(("capability", "dtype"), [(90, torch.float16), (80, torch.float32)])
def test_the_largest_heads_fit_a_small_card(capability, dtype):
    kernels = gpu.TritonKernels("meta", Card(f"sm_{capability}", 132, CARD_OF_24_GB))
    attention = Attention(6, 2, MAX_HEAD_SIZE, scale=0.1, window=512, soft_cap=50.0)
    qkv, out = (torch.empty(1, heads * MAX_HEAD_SIZE, dtype=dtype, device="meta") for heads in (10, 6))
    cache = kernels.kv_cache(1, 2, MAX_HEAD_SIZE, dtype)
    with absent_card(capability) as compiled:
        kernels.attend(qkv, attention, batch_for(1, 1, 1, 1, kernels.device), cache, out)
    assert 0 < max(kernel.metadata.shared for kernel in compiled.values()) <= CARD_OF_24_GB
    assert max(map(stack_bytes, compiled.values())) <= 256
    assert not any("tf32" in kernel.asm["ptx"] for kernel in compiled.values())


def test_what_those_models_do_not_use_compiles_too():
    """Layer norms, ragged sizes, float32, query scales and a cap: the interpreter forgives much."""
    kernels = gpu.TritonKernels("cpu", Card("sm_80", 108, CARD_OF_24_GB))
    trials = [AdapterTrial, EmbedTrial, NormTrial, MatmulTrial, ActivateTrial, WindowTrial]
    trials += [SinkTrial, DeltaRuleTrial, ExpertsTrial, QuantizedExpertsTrial]
    shape = replace(TrialShape.ragged(0), head_size=10)
    with absent_card(80) as compiled:
        for trial in trials:
            trial(shape, torch.float32, torch.float32, seed=0).run(kernels, [0], padding=0)
        table, out = kernels.pack(random_matrix("table", 21, 300, reordered=True)), torch.empty(1, 300)
        kernels.embed(torch.zeros(1, dtype=torch.int32), table, out, add=True)
        kernels.matmul(out, table, torch.empty(1, 21))
    names = {kernel.name for kernel in compiled.values()}
    assert names >= {*MATMULS, "embed_quantized", "normalize_row", "attend_parts", "recur_slice"}
