"""What an engine on the Triton kernels settles before its first request."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from harness.checkpoints import tiny_checkpoint
from harness.model_kinds import KINDS
from harness.synthetic import QWEN3_TOKENS, TOY, WATERMARK, FourBitWeights, random_decoder, vocabulary_of
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.messages import Request, Sampling
from sameseed.core.settings import Settings
from sameseed.kernels.gpu import TritonKernels
from sameseed.kernels.gpu import matmul as dense
from sameseed.kernels.gpu.launch import Card
from sameseed.kernels.gpu.quantized import matmul as quantized
from sameseed.workers.engine import Engine
from sameseed.workers.kernel_choice import choose_kernels
from sameseed.workers.model.weights import RandomWeights
from sameseed.workers.running.runner import Runner
from sameseed.workers.running.sizing import buckets, step_bytes
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.startup import load_model
from tests.kernels.gpu.support import (
    FourBitShapes,
    absent_card,
    qwen_without_weights,
    without_weights,
)

WINDOWED = replace(TOY, layers=(*TOY.layers, replace(TOY.layers[0], window=16)), logit_cap=30.0)
MODELS = {
    "dense": (WINDOWED, RandomWeights, dense),
    "4-bit": (WINDOWED, FourBitWeights, quantized),
    "hybrid": (KINDS["hybrid"].toy, RandomWeights, dense),
    "Gemma 4": (KINDS["Gemma 4"].toy, FourBitWeights, quantized),
}


@pytest.mark.parametrize(("spec", "weights", "matmul"), MODELS.values(), ids=MODELS)
def test_no_step_after_the_warm_up_asks_for_a_new_kernel(monkeypatch, spec, weights, matmul):
    asked, tiles, choose = [], set(), matmul.choose

    def note_and_skip_compilation(key, fn, **_):
        asked.append((fn.name, key))
        return True

    def note_tile(*arguments):
        tile = choose(*arguments)
        tiles.add((tile.rows, tile.outputs))  # experts have the same tiles, with fewer stages
        return tile

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note_and_skip_compilation)
    monkeypatch.setattr(matmul, "choose", note_tile)
    kernels = TritonKernels("cpu", Card("sm_90", 4, 227 << 10))
    decoder = random_decoder(kernels, replace(spec, mlp_width=100), 400, torch.bfloat16, weights)
    sizes = Sizes(context=400, slots=33, pages=200, step_tokens=390, speculate=3, graphs=buckets(48))
    engine, pick = Engine(decoder, vocabulary_of(127), sizes, WATERMARK), random.Random(0)

    def request(number, longest):
        return Request(
            id=str(number),
            prompt=tuple(pick.choices(range(3), k=pick.randint(longest // 2 + 1, longest))),
            seed=number,
            max_tokens=pick.randint(1, 6),
            sampling=Sampling(watermarking=True),
            prompt_logprobs=pick.choice([None, None, None, 1]),
        )

    with absent_card(89):
        engine.runner.warm_up()
        at_start = set(asked)
        for count, longest in [(1, 1), (1, 17), (2, 390), (16, 1), (40, 9), (3, 70), (9, 130)]:
            engine.complete([request(number, longest) for number in range(count)])
    assert tiles == {(tile.rows, tile.outputs) for tile in matmul.TENSOR_CORE_TILES}
    assert set(asked) == at_start
    assert len(asked) > 20 * len(at_start)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    @property
    def total(self):
        return sum(self.sizes)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and result.is_meta and not operation.is_view:
            self.sizes.append(result.nbytes)
        return result


def test_the_room_left_beside_the_pages_is_what_steps_take(monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: True)
    decoder = qwen_without_weights(TritonKernels("meta", Card("sm_90", 132, 227 << 10)), layers=1)
    sizes = Sizes(context=40960, slots=256, pages=0, step_tokens=4096)
    vocabulary = vocabulary_of(QWEN3_TOKENS)
    with absent_card(89), Allocations() as allocations:
        runner = Engine(decoder, vocabulary, sizes, WATERMARK).runner
        for _ in range(2):  # a capture runs the largest step, and then records it in the graphs' own pool
            runner._read(sizes.step_tokens, sizes.slots)
            runner._predict_and_sample(sizes.rows)
    assert allocations.total <= step_bytes(decoder, sizes) <= 1.1 * allocations.total


def allocations_of_a_step(monkeypatch, spec, weights=None):
    """The size of each, the room that is left for them, and what the activations take of it."""
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **_: True)
    decoder = without_weights(TritonKernels("meta", Card("sm_90", 132, 227 << 10)), spec, weights)
    sizes = Sizes(context=16, slots=1, pages=0, step_tokens=1 << 17)  # so that only the tokens count
    with absent_card(89):
        runner = Runner(decoder, sizes, 127, None)
        with Allocations() as allocations:
            runner._read(sizes.step_tokens, sizes.slots)
    activations = sizes.step_tokens * decoder.activation_bytes_per_token
    return allocations.sizes, step_bytes(decoder, sizes), activations


@pytest.mark.parametrize("kind", KINDS)
def test_room_is_left_for_what_each_token_takes_in_other_kinds_of_layer(monkeypatch, kind):
    sizes, room, activations = allocations_of_a_step(monkeypatch, KINDS[kind].toy)
    taken = activations + 2 * sum(set(sizes))  # a later layer gets the blocks that an earlier one has freed
    assert taken <= room <= 1.1 * taken


@pytest.mark.parametrize("spec", [TOY, KINDS["experts"].toy], ids=["dense", "experts"])
def test_room_is_left_for_the_reordered_copy_of_an_input(monkeypatch, spec):
    plain, plain_room, _ = allocations_of_a_step(monkeypatch, spec, FourBitShapes())
    reordered, room, _ = allocations_of_a_step(monkeypatch, spec, FourBitShapes(reordered=True))
    copies = Counter(reordered) - Counter(plain)  # only one exists at a time
    assert 2 * max(copies) <= room - plain_room


def test_a_card_is_part_of_the_arithmetic_only_by_its_architecture():
    def arithmetic(*card):
        return TritonKernels("meta", Card(*card)).arithmetic

    assert arithmetic("sm_90", 132, 227 << 10) == arithmetic("sm_90", 114, 99 << 10)
    assert arithmetic("sm_90", 132, 227 << 10) != arithmetic("sm_80", 132, 227 << 10)
    assert triton.__version__ in arithmetic("sm_90", 132, 227 << 10)


def test_the_triton_kernels_are_refused_without_a_gpu_or_the_interpreter():
    with pytest.raises(SetupError, match="TRITON_INTERPRET=1"):
        choose_kernels(Settings(device="cpu", kernels="triton"))


@pytest.mark.parametrize(
    ("capability", "version", "refusal"),
    [
        ((10, 0), "3.6.0", "install Triton 3.7"),
        ((12, 0), "3.6.0", "install Triton 3.7"),
        ((7, 5), "3.9.0", "Ampere"),
    ],
)
def test_a_card_that_would_compute_wrongly_is_refused(monkeypatch, capability, version, refusal):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(triton, "__version__", version)
    with pytest.raises(ValueError, match=refusal):
        TritonKernels("cuda:0")


def test_gemma_is_refused_in_float16_where_activations_have_that_type(tmp_path):
    checkpoint = open_checkpoint(str(tiny_checkpoint(tmp_path, "gemma2", dtype=torch.float16)), weights=True)
    kernels = TritonKernels("cpu", Card("sm_90", 132, 227 << 10))
    with pytest.raises(SetupError, match="set dtype to bfloat16"):
        load_model(Settings(), checkpoint, 16, kernels)
    assert load_model(Settings(dtype="bfloat16"), checkpoint, 16, kernels).dtype == torch.bfloat16
    assert load_model(Settings(), checkpoint, 16).dtype == torch.float16
