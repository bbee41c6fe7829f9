"""`system_fingerprint` changes when a reply can, and at no other time."""

import json
import math
import shutil
from dataclasses import field, fields, is_dataclass, make_dataclass, replace
from importlib import metadata
from typing import Annotated, get_args

import pytest
import torch

from harness.checkpoints import tiny_checkpoint
from sameseed import LLM
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.settings import Scope, Settings
from sameseed.core.settings.catalog import CATALOG
from sameseed.kernels.cpu import NumbaKernels
from sameseed.workers import startup
from sameseed.workers.model.spec import LayerSpec, ModelSpec, Rope, by_field_number
from tests.released.models import write_model
from tests.support.engines import load

# Users compare stored fingerprints, so these change only with RULES_VERSION or the kernels' `arithmetic`.
PINNED = [
    ("llama", {}, "fp_c1e0bacb5995"),
    (
        "llama-3",
        {"dtype": "float32", "max_model_len": 100, "chat_template": "{{ messages }}"},
        "fp_4e608386d7a1",
    ),
    (
        "gemma3",
        {"reasoning_share": 0.5, "logit_bias_presets": {"a": {"logit_bias": {5: 1}}}},
        "fp_003cafbd4c54",
    ),
    ("gpt2", {"watermark_key_file": "key", "watermark_algorithm": "dual_key_gumbel"}, "fp_1986b800e01a"),
]


def fingerprint(model, **values):
    settings = Settings(model=str(model), **values)
    checkpoint = open_checkpoint(settings.model)
    kernels = NumbaKernels(settings.threads or 1, settings.activations.replace("auto", "float32"))
    decoder = startup.load_model(
        settings, checkpoint, checkpoint.context_length(settings.max_model_len), kernels
    )
    # This machine may have no GPU and no hub, so stand in for what these three settings would select.
    if settings.revision:
        checkpoint = replace(checkpoint, revision=settings.revision)
    if settings.device == "cuda":
        kernels.device = torch.device("cuda")
    if settings.kernels == "triton":
        kernels.arithmetic = "gpu-1"
    return startup.fingerprint_of(settings, checkpoint, decoder)


@pytest.mark.parametrize(("name", "settings", "expected"), PINNED, ids=[name for name, *_ in PINNED])
def test_its_value_is_pinned(name, settings, expected, tmp_path, key_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(name, tmp_path / name)
    monkeypatch.setattr("sameseed.core.fingerprint._version", lambda library: "1.0")
    assert fingerprint(name, **settings) == expected


def test_an_engine_reports_it(tiny_model):
    assert load(tiny_model, max_model_len=100).fingerprint == fingerprint(tiny_model, max_model_len=100)


def test_expect_fingerprint_lets_an_engine_start_under_that_one_only(tiny_model):
    expected, other = (fingerprint(tiny_model, max_model_len=length) for length in (100, 101))
    assert LLM(tiny_model, max_model_len=100, expect_fingerprint=expected).system_fingerprint == expected
    with pytest.raises(SetupError, match=f"is {other}, but expect_fingerprint is {expected}"):
        LLM(tiny_model, max_model_len=101, expect_fingerprint=expected)


def test_the_order_inside_a_request_default_counts_but_not_the_order_of_the_defaults(tiny_model):
    def of(defaults):
        return fingerprint(tiny_model, request_defaults=defaults)

    a_b, b_a = ({"guided_json": {"properties": dict.fromkeys(names, True)}} for names in ("ab", "ba"))
    assert of(a_b | {"seed": 1}) == of({"seed": 1} | a_b) != of(b_a | {"seed": 1})


def another_value(name, folder):
    info = CATALOG[name]
    match name:
        case "model":
            return tiny_checkpoint(folder / "other", rms_norm_eps=0.1)
        case "watermark_key_file":
            (folder / "other-key").write_text("43")
            return str(folder / "other-key")
        case "logit_bias_presets":
            return {"a": {"logit_bias": {5: 1, "6": 2}}}
        case "request_defaults":
            return {"seed": 7}
        case "adapters":
            return {"name": "folder"}
        case "expect_fingerprint":
            return "fp_000000000000"
        case "dtype":
            return "bfloat16"
        case "device":
            return "cuda"
    choices = getattr(info.shape, "values", (True, False, 2, 0.5, "text"))
    return next(value for value in reversed(choices) if value != info.default and is_valid(info, value))


def is_valid(info, value):
    try:
        info.check(value)
    except SetupError:
        return False
    return True


@pytest.mark.parametrize("name", CATALOG)
def test_a_setting_changes_it_exactly_if_it_has_that_scope(name, tiny_model, tmp_path, key_file):
    before = {"model": tiny_model} | ({"watermark_key_file": key_file} if "watermark" in name else {})
    after = before | {name: another_value(name, tmp_path)}
    assert (fingerprint(**before) != fingerprint(**after)) == (Scope.FINGERPRINT in CATALOG[name].scopes)


def test_other_words_for_the_same_thing_keep_it(tiny_model, tmp_path, key_file):
    explicit = {"device": "cpu", "kernels": "numba", "dtype": "float32", "max_model_len": 512}
    model, key = shutil.copytree(tiny_model, tmp_path / "copy"), shutil.copy(key_file, tmp_path / "key-copy")
    expected = fingerprint(tiny_model, watermark_key_file=key_file)
    assert fingerprint(model, watermark_key_file=str(key), **explicit) == expected != fingerprint(tiny_model)


def test_it_follows_the_text_of_a_template_file(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    found = set()
    for text in ("one", "two"):
        (tmp_path / "template").write_text(text)
        found.add(fingerprint(tiny_model, chat_template="~/template"))
    assert len(found) == 2


@pytest.mark.parametrize("library", ["llguidance", "regex"])
def test_it_follows_the_libraries_that_decide_which_tokens_are_allowed(tiny_model, monkeypatch, library):
    before, version = fingerprint(tiny_model), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0" if name == library else version(name))
    assert fingerprint(tiny_model) != before


def test_it_follows_the_spec_where_the_files_are_the_same(tiny_model, monkeypatch):
    """As when another version of transformers assumes another default."""
    before, spec = fingerprint(tiny_model), startup.spec_of(open_checkpoint(str(tiny_model)))
    monkeypatch.setattr(startup, "spec_of", lambda *_: replace(spec, norm_eps=spec.norm_eps * 2))
    assert fingerprint(tiny_model) != before


SIZES = dict.fromkeys(["logits", "width", "mlp_width", "heads", "kv_heads", "head_size"], 2)
SPEC = ModelSpec(**SIZES, layers=(LayerSpec(Rope((1.0, 0.5))),), norm_eps=1e-5, attention_scale=0.5)


def neighbours(value):
    """Copies of a spec that each differ from it in one place."""
    if is_dataclass(value):
        for each in fields(value):
            yield from (replace(value, **{each.name: new}) for new in neighbours(getattr(value, each.name)))
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from ((*value[:index], new, *value[index + 1 :]) for new in neighbours(item))
    elif isinstance(value, float):
        yield math.nextafter(value, math.inf)
    else:
        yield "other" if value is None or isinstance(value, str) else value + 1


def test_every_number_in_a_spec_counts():
    specs = [SPEC, *neighbours(SPEC)]
    assert len({json.dumps(by_field_number(spec), sort_keys=True) for spec in specs}) == len(specs) > 22
    for kind in (Rope, LayerSpec, ModelSpec):
        assert len({get_args(each.type)[1] for each in fields(kind)}) == len(fields(kind))


def test_renaming_reordering_and_adding_fields_keeps_it():
    renamed = [(f"new_{each.name}", each.type, field(default=each.default)) for each in fields(SPEC)]
    added = ("experts", Annotated[int, 1000], field(default=0))
    later = make_dataclass("LaterSpec", [added, *reversed(renamed)], kw_only=True)
    values = {f"new_{each.name}": getattr(SPEC, each.name) for each in fields(SPEC)}
    assert (
        by_field_number(later(**values))
        == by_field_number(SPEC)
        != by_field_number(later(**values, experts=8))
    )
