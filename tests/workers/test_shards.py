"""Any number of shards gives the bits of one. Here they are threads; tests/shipping has them as processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from harness.adapters import tiny_adapter
from harness.families import MODELS, tiny_family
from harness.model_kinds import KINDS
from harness.synthetic import TOY
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.checkpoint.adapter import open_adapter
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.core.settings.configuration import make_settings
from sameseed.core.tokens.vocabulary import Vocabulary
from sameseed.deployments.preflight import check_model
from sameseed.kernels.cpu import NumbaKernels
from sameseed.workers import machine
from sameseed.workers.check.shards import same_as_one_device
from sameseed.workers.engine import Engine
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.shard import Shard
from sameseed.workers.model.spec import DeltaSpec, LayerSpec
from sameseed.workers.model.weights import RandomWeights
from sameseed.workers.running.sizing import choose_sizes
from sameseed.workers.scheduling.sizes import Sizes
from sameseed.workers.startup import fingerprint_of, load_model
from tests.support.engines import answer, request
from tests.support.quantized_files import quantized_copy
from tests.workers.formats.test_safetensors import WRITERS

SIZES = Sizes(context=64, slots=2, pages=8, step_tokens=32, graphs=(2,))
ROPE_VARIANTS = {"llama-llama3", "llama-linear", "llama-yarn", "phi3-longrope"}


def on_threads(count, work):
    barrier, parts = threading.Barrier(count, timeout=120), [None] * count

    def run(rank):
        def gather(own):
            parts[rank] = own
            barrier.wait()
            everyones = torch.stack(parts)
            barrier.wait()
            return everyones

        try:
            return work(Shard(rank, count, gather))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        runs = [pool.submit(run, rank) for rank in range(count)]
    return [run.result() for run in sorted(runs, key=lambda run: "Barrier" in repr(run.exception()))]


def assert_same_on_any_shards(folder, counts=(2, 4), adapter=None, **settings):
    checkpoint = open_checkpoint(str(folder), weights=True)
    vocabulary, loading = Vocabulary.of(checkpoint), threading.Lock()
    digest = adapter and adapter.digest
    last = vocabulary.size - 1  # in the part of the table that overlaps another
    requests = [
        request(
            [*range(3, last, 8), last], "long", max_tokens=3, logprobs=5, prompt_logprobs=2, adapter=digest
        ),
        request([0, last - 1], "short", max_tokens=4, logprobs=5),
    ]

    def replies(shard):
        own = Settings(model=str(folder), threads=shard.count, tensor_parallel_size=shard.count, **settings)
        with loading:
            decoder = load_model(own, checkpoint, SIZES.context, shard=shard)
        engine = Engine(decoder, vocabulary, SIZES)
        if adapter:
            engine.add_adapter(adapter)
        outputs = engine.complete(requests)
        assert [len(output.tokens) for output in outputs] == [3, 4]
        return fingerprint_of(own, checkpoint, decoder), list(map(answer, outputs))

    expected = replies(Shard())
    for count in counts:
        assert on_threads(count, replies) == [expected] * count


@pytest.mark.parametrize("name", sorted(MODELS.keys() - ROPE_VARIANTS))
def test_every_family_on_more_shards_than_it_has_key_heads(tmp_path, name):
    assert_same_on_any_shards(tiny_family(tmp_path, name), counts=[4])


def test_widths_that_the_shards_do_not_divide(tmp_path):
    sizes = {"hidden_size": 50, "moe_intermediate_size": 5, "shared_expert_intermediate_size": 7}
    assert_same_on_any_shards(tiny_family(tmp_path, "qwen2-moe", intermediate_size=41, **sizes))


@pytest.mark.parametrize(
    "settings", [{"quantize": "int4"}, {"quantize": "int8"}, {"activations": "bfloat16"}]
)
def test_every_arithmetic(tmp_path, settings):
    assert_same_on_any_shards(tiny_family(tmp_path, "qwen3-next"), counts=[2], **settings)


@pytest.mark.parametrize("name", ["qwen3.5", "phi3", "gpt2"])
def test_an_adapter_beside_the_base(tmp_path, name):
    base = tiny_family(tmp_path / "base", name)
    assert_same_on_any_shards(base, [4], open_adapter(str(tiny_adapter(base, tmp_path / "adapter")), 4))


def test_quantized_files(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    source = tiny_family(tmp_path / "source", "qwen3-next", **sizes)
    for names in ("awq", "fp8-block", "W4A16-actorder", "W4A16 W8A8 NVFP4 FP8-channel MXFP4"):
        writers, matrices = map(WRITERS.get, names.split()), r"experts\.\d|in_proj_qkvz|q_proj|out_proj"
        quantized, _ = quantized_copy(source, tmp_path / names, *writers, matrices=matrices)
        assert_same_on_any_shards(quantized, counts=[4])


def random_decoder(spec, shard):
    return load_decoder(spec, RandomWeights(torch.float32), NumbaKernels(1), 20, shard=shard)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 8), (4, 4), (4, 12), (1, 2)])
def test_delta_heads_that_alternate_as_in_gguf_files(key_heads, value_heads):
    delta = DeltaSpec(
        key_heads=key_heads, value_heads=value_heads, key_size=8, value_size=6, alternating=True
    )
    spec = replace(TOY, heads=2, kv_heads=1, layers=(LayerSpec(delta=delta), LayerSpec()))
    assert all(on_threads(2, lambda shard: same_as_one_device(random_decoder(spec, shard), 20).holds))


def test_the_check_notices_a_kernel_whose_bits_depend_on_the_heads(monkeypatch):
    attend = NumbaKernels.attend

    def nudged(self, qkv, attention, *rest):
        attend(self, qkv, replace(attention, scale=attention.scale + 1e-6 * attention.heads), *rest)

    monkeypatch.setattr(NumbaKernels, "attend", nudged)
    spec = replace(TOY, heads=2, kv_heads=1)
    assert not any(on_threads(2, lambda shard: same_as_one_device(random_decoder(spec, shard), 20).holds))


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_holds_its_share_of_the_weights_and_of_the_cache(kind):
    spec = replace(KINDS[kind].toy, logits=2048, width=64, mlp_width=256, heads=4, kv_heads=2)
    delta = DeltaSpec(key_heads=2, value_heads=4, key_size=16, value_size=16)
    layers = [
        replace(
            each,
            kv_heads=0,
            delta=each.delta and delta,
            experts=each.experts and replace(each.experts, width=64),
        )
        for each in spec.layers
    ]
    whole, half = (random_decoder(replace(spec, layers=tuple(layers)), Shard(0, count)) for count in (1, 2))
    assert 0.5 <= half.weight_bytes / whole.weight_bytes < 0.53
    assert {window: 2 * size for window, size in half.cache_bytes.items()} == whole.cache_bytes


def test_shards_agree_on_the_sizes_that_the_fullest_allows(monkeypatch):
    spec, memory = replace(TOY, heads=2, kv_heads=2), threading.local()
    monkeypatch.setattr(machine, "memory_bytes", lambda: memory.size)

    def pages(sizes):
        def choose(shard):
            memory.size = sizes[shard.rank] << 20
            return choose_sizes(Settings(), random_decoder(spec, shard), 20_000).pages

        return on_threads(2, choose)

    assert pages([400, 200]) == pages([200, 200]) < pages([400, 400])


def test_a_count_that_cannot_divide_the_model_is_refused_before_the_weights_are_read(tmp_path):
    folder = tiny_family(tmp_path, "llama", num_attention_heads=12, num_key_value_heads=3)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=r"tensor_parallel_size is 2, .* These can: 1, 3, 6, 12$"):
        check_model(make_settings(model=str(folder), tensor_parallel_size=2), weights=True)
    with pytest.raises(SetupError, match="threads must be a multiple of tensor_parallel_size"):
        make_settings(threads=3, tensor_parallel_size=2)
