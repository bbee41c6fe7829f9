"""Unusual model folders work, or say at the start what does not."""

import json
import multiprocessing
import re
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.tokenizers import CHATML
from sameseed import LLM, RequestError, SetupError
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.fingerprint import fingerprint
from sameseed.core.settings import Settings
from sameseed.frontend.planning.model import ServedModel
from tests.api.client import user

PROMPT = [5, 6, 7]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="module")
def plain(tiny_model):
    return LLM(tiny_model, max_slots=2)


def update(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def greedy(llm, **options):
    return llm.generate(PROMPT, temperature=0, seed=0, **options)[0]


def warnings_at_start(folder, caplog):
    ServedModel(Settings(model=str(folder)), open_checkpoint(str(folder)))
    return [record.getMessage() for record in caplog.records if record.name.startswith("sameseed")]


@pytest.mark.parametrize(
    "make",
    [
        lambda usual: {"suppress_tokens": [*usual[:2], 99_999]},
        lambda usual: {"bad_words_ids": [[usual[0]], [2]], "sequence_bias": [[[2], 2.5]]},
        lambda usual: {"sequence_bias": [[[usual[0]], -30.0], [[40], 1.5]]},
        lambda usual: {"max_new_tokens": 5, "max_length": 4},
        lambda usual: {"max_new_tokens": None, "max_length": 9.0},
        lambda usual: {"eos_token_id": [2, usual[1]], "min_new_tokens": 4},
        lambda usual: {"eos_token_id": [2, usual[1]], "min_length": 5},
    ],
)
def test_generation_fields_work_as_in_transformers(folder, plain, caplog, make):
    usual = greedy(plain, max_tokens=12).token_ids
    update(folder / "generation_config.json", **{"max_new_tokens": 12} | make(usual))
    theirs = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([PROMPT]))[0, len(PROMPT) :]
    assert greedy(LLM(folder, max_slots=2)).token_ids == theirs.tolist() != usual
    assert "not applied" not in caplog.text


def test_config_json_stands_in_for_a_missing_generation_config(folder, plain, caplog):
    (folder / "generation_config.json").unlink()
    old_defaults = {"max_length": 20, "top_k": 50, "do_sample": False, "num_beams": 1, "min_length": 0}
    update(folder / "config.json", suppress_tokens=greedy(plain, max_tokens=1).token_ids, **old_defaults)
    theirs = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([PROMPT]), max_new_tokens=8)
    assert greedy(LLM(folder, max_slots=2), max_tokens=8).token_ids == theirs[0, len(PROMPT) :].tolist()
    assert list(open_checkpoint(str(folder)).corrections(512)["generation"]) == ["biases"]
    assert "not applied" not in caplog.text


def test_a_request_overrides_the_models_limits_but_not_its_bans_or_stop_strings(folder):
    fields = {"max_new_tokens": 3, "min_new_tokens": 2, "suppress_tokens": [40], "stop_strings": "aaaaaa"}
    update(folder / "generation_config.json", **fields)
    llm = LLM(folder, max_slots=2)
    assert len(greedy(llm, logit_bias={2: 100}).token_ids) == 3
    assert greedy(llm, logit_bias={2: 100}, min_tokens=0).token_ids == [2]
    assert greedy(llm, logit_bias={40: 100, 41: 50}, max_tokens=5).token_ids == [41] * 5
    letter = llm.generate("a", max_tokens=1)[0].prompt_token_ids
    assert greedy(llm, allowed_token_ids=letter, max_tokens=20, stop="b").stop_reason == "aaaaaa"


def test_the_fields_that_are_not_applied_are_named_in_one_warning(folder, caplog):
    harmless = {"use_cache": False, "do_sample": True, "typical_p": 1.0, "length_penalty": 2.0}
    ignored = {"num_beams": 4, "no_repeat_ngram_size": 3, "bad_words_ids": [[5, 6]]}
    update(folder / "generation_config.json", **harmless, **ignored)
    assert warnings_at_start(folder, caplog) == [
        f"{folder}/generation_config.json: these are not applied: "
        "num_beams, no_repeat_ngram_size, bad_words_ids of several tokens."
    ]


@pytest.mark.parametrize(
    ("fields", "moves"),
    [
        ({"temperature": 0.5, "no_repeat_ngram_size": 3, "suppress_tokens": [], "max_length": 512}, False),
        ({"max_length": 20, "min_length": 0, "bad_words_ids": [[2]]}, False),
        ({"suppress_tokens": [5]}, True),
        ({"stop_strings": ["a"]}, True),
        ({"max_new_tokens": 100}, True),
        ({"min_length": 9}, True),
    ],
)
def test_the_fingerprint_moves_only_if_replies_do(folder, fields, moves, monkeypatch):
    monkeypatch.setattr("sameseed.core.checkpoint.checkpoint._hash_folder", lambda folder: "same files")

    def current():
        return fingerprint(
            Settings(), open_checkpoint(str(folder)), device="", kernels="", dtype="", spec=None
        )

    without = current()
    update(folder / "generation_config.json", **fields)
    assert (current() != without) == moves


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("adapter_config.json", {"peft_type": "LORA"}, "adapter is not applied.*merge_and_unload"),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map is not run"),
        ("model.safetensors.index.json", {"weight_map": {"a": "b"}}, "model.safetensors is not read"),
    ],
)
def test_what_else_is_left_out_gets_a_warning(folder, caplog, file, content, words):
    if not (folder / file).exists():
        (folder / file).write_text("{}")
    update(folder / file, **content)
    (warning,) = warnings_at_start(folder, caplog)
    assert file in warning
    assert re.search(words, warning)


@pytest.mark.parametrize("lacks", [["model.safetensors"], ["model.safetensors", "config.json"]])
def test_an_adapter_whose_base_is_missing_is_refused_as_one(folder, lacks):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "/someone/base"}')
    for name in lacks:
        (folder / name).unlink()
    with pytest.raises(SetupError, match=r"is a PEFT adapter.*someone/base.*the setting adapters"):
        LLM(folder)


@pytest.mark.parametrize("template", ["", " \n", CHATML[:20], CHATML[:60], "{{ bos_token }}"])
def test_a_damaged_template_is_named_and_answers_no_chat(folder, plain, caplog, template):
    (folder / "chat_template.jinja").write_text(template)
    llm = LLM(folder, max_slots=2)
    (warning,) = caplog.messages
    assert f"{folder}/chat_template.jinja, line" in warning
    assert "\n" not in warning
    with pytest.raises(RequestError, match=r"chat_template\.jinja"):
        llm.chat(user("Hi"))
    assert greedy(llm, max_tokens=5).token_ids == greedy(plain, max_tokens=5).token_ids


def test_a_damaged_template_in_the_tokenizers_config_is_named_unless_the_setting_replaces_it(folder, caplog):
    (folder / "chat_template.jinja").unlink()
    update(folder / "tokenizer_config.json", chat_template=CHATML[:60])
    assert LLM(folder, max_slots=2, chat_template=CHATML).chat(user("Hi"), max_tokens=1)[0].token_ids
    (warning,) = warnings_at_start(folder, caplog)
    assert "tokenizer_config.json: chat_template, line" in warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_replies(folder, plain, encoding):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    options = {"messages": user("Hi"), "seed": 1, "max_tokens": 8}
    assert LLM(folder, max_slots=2).chat(**options) == plain.chat(**options)
    if encoding == "utf-8-sig":  # transformers puts this mark in the prompt
        assert open_checkpoint(str(folder)).corrections(512) == {"template": True}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_to_use_spawn(tiny_model, plain):
    def child():
        for call in (lambda: greedy(plain, max_tokens=5), lambda: LLM(tiny_model)):
            with pytest.raises(RuntimeError, match="spawn"):
                call()

    before = greedy(plain, max_tokens=5)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    process.kill()
    assert process.exitcode == 0
    assert greedy(plain, max_tokens=5) == before
