from dataclasses import replace

import pytest
import torch

from harness.synthetic import QWEN3_TRIAL, batch_for
from sameseed.kernels.gpu import TritonKernels, attention, matmul, segments
from sameseed.kernels.operands import MAX_HEAD_SIZE, NONE, PAGE_TOKENS, Attention, KVCache
from sameseed.kernels.reference import attended
from sameseed.workers.check.attention import AttentionTrial, SinkTrial
from sameseed.workers.check.delta_rule import DeltaRuleTrial
from sameseed.workers.check.experts import ExpertsTrial, QuantizedExpertsTrial
from sameseed.workers.check.kernels import TOLERANCES, TRIALS, compare_kernels, relative_error
from sameseed.workers.check.quantized import QuantizedTrial
from sameseed.workers.check.trial import TrialShape
from tests.kernels.gpu.device.conftest import ON_GPU
from tests.kernels.gpu.support import failures

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# The interpreter takes seconds for each of these. So here each gets one type and a smaller shape, and the
# toy report tries the other types.
SLOW_TRIALS = {
    QuantizedTrial: "bfloat16",
    AttentionTrial: "bfloat16",  # WindowTrial has the same kernels, in every type
    SinkTrial: "float32",
    DeltaRuleTrial: "float16",
    ExpertsTrial: "float32",
    QuantizedExpertsTrial: "bfloat16",
}
SMALL = TrialShape(rows=3, width=20, outputs=19, heads=2, kv_heads=1, head_size=10, context=5, vocabulary=0)


def cases():
    for index, (name, dtype) in enumerate(DTYPES.items()):
        if ON_GPU:
            shapes = [TrialShape.ragged(index, rows=300, context=1500)] + [QWEN3_TRIAL] * (
                dtype == torch.bfloat16
            )
        else:
            shapes = [TrialShape.ragged(index + 3, rows=14, context=48)]
        for seed, shape in enumerate(shapes, start=3 * index):
            for trial in TRIALS:
                if ON_GPU or trial not in SLOW_TRIALS:
                    yield pytest.param(trial, dtype, shape, seed, id=f"{trial.name}-{name}-{shape.width}")
                elif SLOW_TRIALS[trial] == name:
                    yield pytest.param(trial, dtype, SMALL, seed, id=f"{trial.name}-{name}")


@pytest.mark.parametrize(("trial", "dtype", "shape", "seed"), list(cases()))
def test_a_kernel_matches_the_reference_and_ignores_the_batch(kernels, trial, dtype, shape, seed):
    batches = 5 if ON_GPU else 2
    assert failures(compare_kernels(kernels, dtype, shape, seed=seed, batches=batches, trials=[trial])) == []


def normal(kernels, dtype, *size):
    generator = torch.Generator().manual_seed(sum(size))
    return torch.randn(size, generator=generator).to(kernels.device, dtype)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_every_matmul_tile_gives_the_same_bits(kernels, dtype):
    tiles = matmul.tiles_for(kernels.card, dtype)
    rows = tiles[-1].rows * (matmul.BAND.value + 1) - 3  # a second band of row tiles, and a ragged one
    inputs, outputs = (4096, 1000) if ON_GPU else (70, 40)
    x, weight = normal(kernels, dtype, rows, inputs), kernels.pack(normal(kernels, dtype, outputs, inputs))
    results = [torch.full((rows, outputs), torch.nan, device=kernels.device) for _ in tiles]
    for tile, out in zip(tiles, results, strict=True):
        matmul.launch(x, weight, out, tile)
    assert all(result.equal(results[0]) for result in results)
    assert relative_error(results[0].cpu(), x.float().cpu() @ weight.data.float().cpu().T) < 1e-4


def attend(kernels, qkv, layer, batch, cache):
    out = qkv.new_full((len(qkv), layer.heads * layer.head_size), torch.nan)
    kernels.attend(qkv, layer, batch, cache, out)
    return out.cpu()


@pytest.mark.parametrize("window", [0, 515])
def test_prefill_and_decode_agree_where_the_parts_wrap_around(kernels, window):
    """The chunk crosses from the last part back into the first, and its windows begin in two parts."""
    dtype, size, chunk = torch.float16, 16, 6
    context = attention.PARTS.value * attention.RUN_KEYS.value + 4
    layer = Attention(3, 1, size, scale=0.6, window=window)
    batch = batch_for(1, context, chunk, 1, kernels.device)
    cache = KVCache(*normal(kernels, dtype, 2, len(batch.pages), 1, PAGE_TOKENS, size))
    qkv = normal(kernels, dtype, chunk, 5 * size)

    one_program = TritonKernels(kernels.device.type, replace(kernels.card, processors=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "PROGRAMS_PER_PROCESSOR", 1)
        prefill = attend(one_program, qkv, layer, batch, cache)
    for token in (1, chunk - 1):
        alone = replace(batch, positions=batch.positions[token:], token_starts=batch.token_starts // chunk)
        assert attend(kernels, qkv[token : token + 1].clone(), layer, alone, cache).equal(
            prefill[None, token]
        )

    keys, values = (
        part[batch.pages].view(-1, 1, size)[:context].float() for part in (cache.keys, cache.values)
    )
    expected = attended(qkv.view(chunk, 5, size)[:, :3].float(), keys, values, batch.positions, layer)
    assert relative_error(prefill, expected.flatten(1).cpu()) < TOLERANCES[dtype]


def test_a_page_before_the_window_is_not_read_even_if_its_tile_is(kernels):
    """Page NONE would be the one before the first, which holds NaN here."""
    dtype, size, context = torch.float16, 16, PAGE_TOKENS + 5
    batch, layer = batch_for(1, context, 2, 1, kernels.device), Attention(1, 1, size, scale=0.5, window=3)
    pool, qkv = normal(kernels, dtype, 2, 3, 1, PAGE_TOKENS, size), normal(kernels, dtype, 2, size)
    pool[:, 0] = torch.nan
    expected = attend(kernels, qkv, layer, batch, KVCache(*pool[:, 1:]))
    batch.pages[0] = NONE
    assert attend(kernels, qkv, layer, batch, KVCache(*pool[:, 1:])).equal(expected)


def test_the_largest_heads_match_the_reference_and_ignore_the_batch(kernels):
    shape = replace(QWEN3_TRIAL, heads=16, kv_heads=2, context=1500) if ON_GPU else replace(SMALL, context=18)
    shape, trials = replace(shape, head_size=MAX_HEAD_SIZE), [SinkTrial if ON_GPU else AttentionTrial]
    assert failures(compare_kernels(kernels, torch.bfloat16, shape, batches=1, trials=trials)) == []


def test_a_sequence_is_found_among_more_than_one_search_tile_of_them(kernels):
    count, size = segments.SEARCH_TILE.value + 2, 16
    batch = batch_for(2, 1, 1, 1, kernels.device)
    spread = torch.tensor([0] + [1] * (count - 1) + [2], dtype=torch.int32, device=kernels.device)
    batch = replace(batch, token_starts=spread, page_starts=spread[:-1])
    cache = KVCache(*normal(kernels, torch.float32, 2, 2, 1, PAGE_TOKENS, size))
    out = attend(
        kernels, normal(kernels, torch.float32, 2, 3 * size), Attention(1, 1, size, 1.0), batch, cache
    )
    torch.testing.assert_close(out, cache.values[batch.pages, 0, 0].cpu())


def test_pages_past_two_to_the_31_elements_are_reached(kernels):
    size = 256
    far = 2**31 // (PAGE_TOKENS * size) + 1
    cache = kernels.kv_cache(far + 1, 1, size, torch.float16)  # a CPU backs only what is touched
    batch = batch_for(1, 1, 1, 1, kernels.device)
    batch = replace(batch, pages=batch.pages + far, places=batch.places + far * PAGE_TOKENS)
    qkv, layer = normal(kernels, torch.float16, 1, 3 * size), Attention(1, 1, size, scale=0.1)
    kernels.rotate_and_store(qkv, layer, batch, cache)
    assert cache.keys[far, 0, 0].equal(qkv[0, size : 2 * size])
    assert attend(kernels, qkv, layer, batch, cache).equal(qkv[:, 2 * size :].cpu())


def test_clamping_keeps_a_nan(kernels):
    gate, times = torch.tensor([[[torch.nan, 1]], [[1, torch.nan]]], device=kernels.device)
    kernels.activate(gate, "clamped_swiglu", times, times)
    assert times.isnan().all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(kernels, poison):
    batch, layer = batch_for(1, 8, 8, 1, kernels.device), Attention(1, 1, 32, scale=0.1)
    qkv, cache = normal(kernels, torch.float16, 8, 3 * 32), kernels.kv_cache(1, 1, 32, torch.float16)
    qkv[5, -1] = poison
    kernels.rotate_and_store(qkv, layer, batch, cache)
    assert attend(kernels, qkv, layer, batch, cache).isfinite().all(1).tolist() == [True] * 5 + [False] * 3
