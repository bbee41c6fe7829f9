"""An updated engine is the one that a fresh load would give."""

import gc
import shutil
import weakref

import pytest
import torch

from harness.adapters import tiny_adapter
from harness.families import tiny_family
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.settings import Settings
from sameseed.workers.weight_updates import WeightUpdates
from tests.support.engines import answer, load, request
from tests.support.reference import reference
from tests.workers.test_adapters import PROMPT, added
from tests.workers.test_families import rewrite_weights


def updatable(folder, **settings):
    engine = load(folder, **settings)
    updates = WeightUpdates(Settings(model=str(folder), **settings), open_checkpoint(str(folder)), engine)
    return engine, lambda source: updates.apply(updates.prepare(source))


def reply(engine, **fields):
    return answer(engine.complete([request(PROMPT, max_tokens=4, logprobs=3, **fields)])[0])


def trained(base, folder, dtype=torch.float32):
    shutil.copytree(base, folder)
    rewrite_weights(folder, lambda weights: {name: each.to(dtype) * 1.1 for name, each in weights.items()})
    return folder


@pytest.mark.parametrize(("family", "settings"), [("gemma4-small", {}), ("qwen3-next", {"quantize": "int4"})])
def test_from_a_folder(tmp_path, family, settings):
    base = tiny_family(tmp_path / "base", family, dtype=torch.bfloat16)
    (engine, update), newer = updatable(base, **settings), trained(base, tmp_path / "newer")
    before, fresh = (engine.fingerprint, reply(engine)), load(newer, **settings)
    old_matrix = weakref.ref(engine.decoder.layer_matrices[0])
    update(newer)
    gc.collect()
    assert old_matrix() is None
    assert (engine.fingerprint, reply(engine)) == (fresh.fingerprint, reply(fresh))
    assert engine.fingerprint != before[0]
    assert reply(engine) != before[1]
    update(base)
    assert (engine.fingerprint, reply(engine)) == before


@pytest.mark.parametrize("family", ["llama-biased-tied", "gpt2", "gpt-oss", "mixtral"])
def test_from_a_trainers_parameters_at_once_or_one_by_one(tmp_path, family):
    base = tiny_family(tmp_path / "base", family)
    newer = trained(base, tmp_path / "newer")
    parameters, expected = list(reference(newer).named_parameters()), reply(load(newer))
    (whole, update_whole), (piecewise, update_piece) = updatable(base), updatable(base)
    fingerprints = {whole.fingerprint}
    assert reply(whole) != expected
    update_whole(iter(parameters))
    for pair in parameters:
        update_piece([pair])
        fingerprints.add(piecewise.fingerprint)
    assert reply(whole) == reply(piecewise) == expected
    assert len({id(layer.mixer.attention.rotation) for layer in piecewise.decoder.layers}) == 1
    assert (whole.fingerprint, len(fingerprints)) == (piecewise.fingerprint, 1 + len(parameters))


def test_adapters_stay_and_a_folder_needs_no_tokenizer(tiny_model, tmp_path):
    (engine, update), newer = updatable(tiny_model), trained(tiny_model, tmp_path / "newer")
    fresh, folder = load(newer), tiny_adapter(tiny_model, tmp_path / "adapter")
    before = reply(engine, adapter=(digest := added(engine, folder)))
    for path in newer.glob("tokenizer*"):
        path.unlink()
    update(newer)
    assert reply(engine, adapter=digest) == reply(fresh, adapter=added(fresh, folder)) != before
    assert engine.fingerprint not in (fresh.fingerprint, load(tiny_model).fingerprint)


def test_a_bad_update_changes_nothing(tiny_model, tmp_path):
    engine, update = updatable(tiny_model)
    before, good = (engine.fingerprint, reply(engine)), ("model.norm.weight", torch.ones(48))
    last, lacking = "model.layers.1.mlp.down_proj.weight", trained(tiny_model, tmp_path / "lacking")
    rewrite_weights(lacking, lambda weights: {name: weights[name] for name in weights.keys() - {last}})
    for source, message in [
        (lacking, "lack layers.1.mlp.down_proj.weight"),
        (tiny_family(tmp_path / "wider", "llama", intermediate_size=96), "another architecture.*mlp_width"),
        (tmp_path / "absent", "is not a folder"),
        ([good, (last, torch.ones(3, 3))], r"has the shape \(3, 3\)"),
        ([good, (last, torch.full((48, 88), torch.inf))], "not finite"),
        ([good, ("model.layers.7.mlp.up_proj.weight", torch.ones(1))], "no place for 1 .* layers.7"),
        ([good, (last, [1.0])], "pair of a name and a tensor"),
        ([], "no tensors"),
    ]:
        with pytest.raises(SetupError, match=message):
            update(source)
        assert (engine.fingerprint, reply(engine)) == before


def test_an_engine_with_requests_takes_no_update(tiny_model, tmp_path):
    engine, update = updatable(tiny_model)
    engine.submit(engine.prepare(request(PROMPT)))
    with pytest.raises(RuntimeError, match="while it has requests"):
        update(trained(tiny_model, tmp_path / "newer"))
