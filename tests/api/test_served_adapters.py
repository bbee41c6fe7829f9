"""Picking an adapter by name, on every route."""

import json
import shutil

import pytest

from harness.adapters import edit_adapter_config, tiny_adapter
from harness.local_server import serve_locally
from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import SetupError
from sameseed.core.served_adapters import add_adapters, with_adapters
from sameseed.core.settings.configuration import make_settings
from tests.api.client import CHAT, COMPLETIONS, Client, user

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12, "return_token_ids": True}
PROMPT = "Hello there"
TRITON = "/v2/models/{}/generate"
BODIES = {
    COMPLETIONS: {"prompt": PROMPT},
    CHAT: {"messages": user(PROMPT)},
    "/v1/responses": {"input": PROMPT},
    "/v1/messages": {"messages": user(PROMPT)},
    "/generate": {"text": PROMPT},
    TRITON.format("ensemble"): {"text_input": PROMPT},
}


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return tiny_adapter(tiny_model, tmp_path_factory.mktemp("adapter"), spread=0.5)


@pytest.fixture(scope="module")
def local_server(tiny_model, adapter):
    adapters = dict.fromkeys(["team/tuned", "claude-tuned"], str(adapter))
    with serve_locally(tiny_model, served_model_name="base", adapters=adapters) as server:
        yield server


def found(value, name):
    """The first field of this name, at any depth."""
    if isinstance(value, dict) and name in value:
        return value[name]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return next(filter(None, (found(each, name) for each in inner)), None)


def ask(client, path, **fields):
    reply = client.json(path, BODIES.get(path, {"text_input": PROMPT}) | GREEDY | fields)
    return found(reply, "system_fingerprint"), found(reply, "token_ids") or reply["output_ids"]


@pytest.mark.parametrize("path", BODIES)
def test_model_picks_an_adapter_on_every_dialect(client, path):
    like = COMPLETIONS if BODIES[path].keys() & {"prompt", "text", "text_input"} else CHAT
    base, tuned = ask(client, path), ask(client, path, model="team/tuned")
    assert (base, tuned) == (ask(client, like, model="base"), ask(client, like, model="team/tuned"))
    assert (base[0] != tuned[0], base[1] != tuned[1]) == (True, True)
    assert ask(client, path, model="claude-tuned") == tuned
    assert client.request(path, BODIES[path] | GREEDY | {"model": "other"}).status == 404


def test_tritons_path_and_sglangs_lora_path_pick_one_too(client):
    tuned = ask(client, COMPLETIONS, model="team/tuned")
    for name in ("team/tuned", "team/tuned/versions/1"):
        assert ask(client, TRITON.format(name)) == ask(client, TRITON.format(name), model="ensemble") == tuned
    assert ask(client, "/generate", lora_path="team/tuned") == tuned
    assert client.request(TRITON.format("base"), {"text_input": PROMPT, "model": "team/tuned"}).status == 400


def test_adapters_are_listed_after_the_base(client):
    cards = [(card.id, getattr(card, "parent", None)) for card in client.openai().models.list()]
    assert cards == [("base", None), ("team/tuned", "base"), ("claude-tuned", "base")]
    assert client.json("/v1/models/team/tuned")["id"] == "team/tuned"


def test_a_peft_folder_as_the_model_serves_its_base_with_it(client, adapter):
    tuned = ask(client, COMPLETIONS, model="team/tuned")
    with serve_locally(adapter, expect_fingerprint=tuned[0]) as server:
        own = Client(server.url)
        assert ask(own, COMPLETIONS) == ask(own, COMPLETIONS, model=str(adapter)) == tuned
        assert ask(own, TRITON.format("ensemble")) == tuned
        assert [card["id"] for card in own.json("/v1/models")["data"]] == [str(adapter)]
    settings = make_settings(model=str(adapter), expect_fingerprint=server.engine.fingerprint)
    with pytest.raises(SetupError, match=f"system_fingerprint is {tuned[0]}"):
        add_adapters(server.engine, *with_adapters(settings, open_checkpoint(settings.model)))


def test_a_chat_template_beside_such_an_adapter_counts_if_it_is_not_the_bases(tiny_model, adapter, tmp_path):
    def template():
        return with_adapters(make_settings(model=str(folder)), open_checkpoint(str(folder)))[0].chat_template

    folder = shutil.copytree(adapter, tmp_path / "saved")
    shutil.copy(tiny_model / "chat_template.jinja", folder)
    assert template() is None
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert template() == "{{ messages }}"


def test_an_adapter_beside_full_weights_is_left_out(tiny_model, adapter, tmp_path):
    both = shutil.copytree(adapter, shutil.copytree(tiny_model, tmp_path / "both"), dirs_exist_ok=True)
    checkpoint = open_checkpoint(str(both))
    assert (checkpoint.adapter, checkpoint.revision) == (None, open_checkpoint(str(tiny_model)).revision)


@pytest.mark.parametrize(
    ("base", "words"), [(None, "no base_model_name_or_path"), (".", "not a whole model")]
)
def test_an_adapter_without_a_usable_base_says_so(adapter, tmp_path, monkeypatch, base, words):
    monkeypatch.chdir(folder := shutil.copytree(adapter, tmp_path / "adapter"))
    edit_adapter_config(folder, base_model_name_or_path=base)
    with pytest.raises(SetupError, match=words):
        open_checkpoint(str(folder))
