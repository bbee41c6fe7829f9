"""LoRA adapters in the engine, with peft as the reference."""

import random

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from harness.adapters import edit_adapter_config, tiny_adapter
from harness.families import tiny_family
from sameseed.core.checkpoint.adapter import open_adapter
from sameseed.core.errors import RequestError, SetupError
from tests.support.engines import answer, assert_nothing_held, load, request, resized
from tests.support.quantized_files import quantized_copy
from tests.support.reference import reference
from tests.workers.formats.test_safetensors import WRITERS

PROMPT = random.Random(0).choices(range(250), k=45)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def added(engine, folder):
    engine.add_adapter(adapter := open_adapter(str(folder), 64))
    return adapter.digest


def assert_matches_peft(engine, base, folder):
    scoring = request(PROMPT, max_tokens=1, prompt_logprobs=0, adapter=added(engine, folder))
    ours = [entry.value for entry in engine.complete([scoring])[0].prompt_logprobs]
    model = PeftModel.from_pretrained(reference(base), folder)

    def logprobs():
        return model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(44), PROMPT[1:]].tolist()

    assert ours == pytest.approx(logprobs(), abs=3e-4)
    with model.disable_adapter():
        assert ours != pytest.approx(logprobs(), abs=1e-2)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"r": 19, "use_rslora": True}),
        ("llama", {"rank_pattern": {"q_proj": 1, r"1\.mlp\..*": 7}, "alpha_pattern": {"v_proj": 30}}),
        ("gpt2", {}),
        ("phi3", {}),
        ("granite-4", {}),
        ("qwen3.5", {}),
        ("qwen3-next", {"target_modules": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]}),
        ("gemma4-small", {}),
        ("gemma4-large", {"target_modules": r".*language_model.*\.([qko]|down)_proj"}),
    ],
)
def test_logprobs_equal_those_of_peft(tmp_path, family, config):
    base = tiny_family(tmp_path / "base", family)
    assert_matches_peft(load(base), base, tiny_adapter(base, tmp_path / "adapter", **config))


def test_on_a_quantized_base_and_saved_in_bfloat16(tmp_path):
    source = tiny_family(tmp_path / "source", "llama", hidden_size=64, intermediate_size=96)
    quantized, dense = quantized_copy(source, tmp_path, WRITERS["W4A16-actorder"])
    folder = tiny_adapter(dense, tmp_path / "adapter")
    rewrite(folder, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    assert_matches_peft(load(quantized, activations="float32"), dense, folder)


def rewrite(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return load(tiny_model)


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    configs = [
        {"r": 1},
        {"r": 16},
        {"r": 21, "target_modules": ["v_proj"]},
        {"r": 4, "target_modules": ATTENTION},
    ]
    folders = [tiny_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), **each) for each in configs]
    return [open_adapter(str(folder), 64) for folder in folders]


def with_adapters(engine, adapters, /, **sizes):
    engine = resized(engine, **sizes)
    for adapter in adapters:
        engine.add_adapter(adapter)
    return engine


@pytest.mark.parametrize("sizes", [{"overlap": True}, {"speculate": 2}, {"graphs": (), "adapter_rank": 21}])
def test_each_request_gets_the_bits_that_it_gets_alone(engine, adapters, sizes):
    pick, digests = random.Random(1), [None, *(adapter.digest for adapter in adapters)]
    requests = [
        request(
            PROMPT[: pick.randint(17, 45)],
            str(n),
            max_tokens=pick.randint(5, 30),
            adapter=digests[n % 5],
            logprobs=2,
        )
        for n in range(20)
    ]
    alone = with_adapters(engine, adapters, slots=1, adapters=1, prefix_cache=False).complete(requests)
    busy = with_adapters(engine, adapters, slots=8, adapters=2, pages=10, step_tokens=40, **sizes)
    mixes, forward = set(), busy.runner.forward

    def watched(plan):
        mixes.add(frozenset(chunk.adapter_row for chunk in plan.chunks))
        forward(plan)

    busy.runner.forward = watched
    assert list(map(answer, busy.complete(requests))) == list(map(answer, alone))
    assert {None, 0, 1} in mixes
    assert busy.stats().preemptions > 0 < busy.stats().cached_tokens
    assert busy.scheduler.slots.adapter_rows.used == 0
    assert_nothing_held(busy)


def test_adapters_share_no_cached_pages(engine, adapters):
    engine, digests = with_adapters(engine, adapters), [None, adapters[0].digest, adapters[1].digest]
    cached = [engine.complete([request(PROMPT, adapter=each)])[0].cached_tokens for each in digests * 2]
    assert cached == [0, 0, 0, 32, 32, 32]


def test_a_request_that_waits_for_a_row_is_passed_but_not_starved(engine, adapters):
    engine = with_adapters(engine, adapters, slots=4, adapters=1)
    finished = []

    def submit(name, adapter):
        engine.submit(engine.prepare(request([5], name, max_tokens=6, adapter=adapter.digest)))

    submit("first", adapters[0])
    submit("other", adapters[1])
    for step in range(40):
        submit(f"later {step}", adapters[0])
        finished += [output.id for output in engine.step() if output.last]
    assert 1 < finished.index("other") <= 5


def test_a_removed_adapter_finishes_its_requests_and_takes_no_more(engine, adapters):
    engine, asked = with_adapters(engine, adapters), request(PROMPT, adapter=adapters[1].digest)
    expected, tokens = engine.complete([asked])[0].tokens, []
    engine.submit(engine.prepare(asked))
    engine.remove_adapter(asked.adapter)
    while not engine.idle:
        tokens += [token for output in engine.step() for token in output.tokens]
        if len(tokens) == 3:
            engine.clear_cache()
    assert (tokens, engine.stats().preemptions) == (expected, 1)
    with pytest.raises(RequestError, match="adapter is not loaded"):
        engine.prepare(asked)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return tiny_adapter(tiny_model, tmp_path)


def test_the_digest_follows_what_is_computed(folder):
    digests = [open_adapter(str(folder), 64).digest]
    for change in ({"lora_dropout": 0.3, "target_modules": ["x"]}, {"lora_alpha": 3}):
        edit_adapter_config(folder, **change)
        digests.append(open_adapter(str(folder), 64).digest)
    rewrite(folder, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert digests[0] == digests[1] != digests[2] != open_adapter(str(folder), 64).digest


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save is not supported"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base"),
        ({"r": 65}, "rank is 65, above the max_adapter_rank of 64"),
        ({"r": 5}, "does not have the rank 5"),
        ({"lora_alpha": "high"}, r"\$\.lora_alpha"),
        ({"alpha_pattern": {"q_proj": 1e300}}, r"\$\.alpha_pattern"),
        ({"alpha_pattern": {"(": 1}}, "is no pattern"),
    ],
)
def test_a_config_that_we_do_not_compute_is_refused_by_name(folder, fields, message):
    edit_adapter_config(folder, **fields)
    with pytest.raises(SetupError, match=message):
        open_adapter(str(folder), 64)


QUERY = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
HEAD = "base_model.model.lm_head.lora_{}.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({QUERY: torch.ones(4, 50)}, "another base model: its layers.0.self_attn.q_proj has 50 inputs"),
        ({QUERY: torch.full((4, 48), torch.nan)}, "not finite"),
        ({QUERY: None}, "only one of lora_A and lora_B"),
        ({HEAD.format("A"): torch.ones(4, 48), HEAD.format("B"): torch.ones(9, 4)}, "updates lm_head"),
        (
            {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 9)},
            "lora_embedding_A is not",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(engine, folder, change, message):
    rewrite(
        folder, lambda tensors: {name: each for name, each in (tensors | change).items() if each is not None}
    )
    with pytest.raises(SetupError, match=message):
        added(engine, folder)


def test_a_cut_or_missing_file_is_named(folder):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    for _ in range(2):
        with pytest.raises(SetupError, match=r"cannot read .*adapter_model\.safetensors"):
            open_adapter(str(folder), 64)
        path.unlink(missing_ok=True)
