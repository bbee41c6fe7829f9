"""An `LLM`'s adapters and weights, changed while it runs."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from peft import PeftModel

from harness.adapters import edit_adapter_config, tiny_adapter
from harness.checkpoints import tiny_checkpoint
from harness.servers import wait_for
from harness.tokenizers import byte_level_tokenizer
from sameseed import LLM, RequestError, SetupError
from tests.api.client import user
from tests.support.engines import held_steps
from tests.support.reference import reference

PROMPT = list(range(5, 45))  # whole pages of it are cached
FIELDS = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return {
        name: str(tiny_adapter(base, tmp_path_factory.mktemp(name), seed)) for seed, name in enumerate("ab")
    }


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """A model with other weights, and its folder."""
    model, folder = reference(base), tmp_path_factory.mktemp("trained")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1.1
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def fresh(trained, adapters):
    return LLM(trained[1], max_slots=2, adapters=adapters)


@pytest.fixture
def llm(base, adapters):
    return LLM(base, max_slots=4, adapters={"a": adapters["a"]})


@contextmanager
def a_trainers_defaults():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.device("meta"):  # in place of a GPU
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def ask(llm, **fields):
    (reply,) = llm.generate(PROMPT, **FIELDS, **fields)
    return reply, reply.system_fingerprint


def test_a_call_or_a_prompt_picks_an_adapter_which_gives_the_logprobs_of_peft(llm, base, adapters):
    llm.load_adapter("b", adapters["b"])
    names = [None, "a", "b", str(base)]
    replies = llm.generate([PROMPT] * 4, each=[{"model": name} for name in names], **FIELDS)
    assert [(each, each.system_fingerprint) for each in replies] == [ask(llm, model=name) for name in names]
    assert len({reply.system_fingerprint for reply in replies}) == 3
    assert replies[0].system_fingerprint == llm.system_fingerprint
    for name, reply in zip("ab", replies[1:3], strict=True):
        theirs = PeftModel.from_pretrained(reference(base), adapters[name])
        logits = theirs(torch.tensor([PROMPT + reply.token_ids])).logits[0, len(PROMPT) - 1 :]
        expected = logits.log_softmax(-1)[range(20), reply.token_ids].tolist()
        assert [logprob.value for logprob in reply.logprobs] == pytest.approx(expected, abs=3e-4)
    (chatted,) = llm.chat(user("Hi"), model="b", max_tokens=1)
    streamed = next(llm.stream("Hi", model="b"))
    assert chatted.system_fingerprint == streamed.system_fingerprint == replies[2].system_fingerprint

    with LLM(adapters["a"], max_slots=2) as adapted:
        assert ask(adapted) == (replies[1], adapted.system_fingerprint) == ask(llm, model="a")
        with pytest.raises(SetupError, match="the name of the model itself"):
            adapted.unload_adapter(adapters["a"])


def test_names_come_and_go_and_a_refusal_changes_nothing(llm, base, adapters, tmp_path):
    first = ask(llm, model="a")
    llm.load_adapter("twin", adapters["a"])
    edit_adapter_config(tiny_adapter(base, tmp_path), use_dora=True)
    for name, folder, message in [
        ("a", tmp_path, "adapter 'a'.*use_dora"),
        ("a", tmp_path / "absent", "not a folder"),
        ("", adapters["b"], "name must be a string"),
        (str(base), adapters["b"], "the name of the model itself"),
    ]:
        with pytest.raises(SetupError, match=message):
            llm.load_adapter(name, folder)
    assert ask(llm, model="a") == first
    llm.load_adapter("a", adapters["b"])
    assert ask(llm, model="a")[0] != first[0]
    llm.unload_adapter("a")
    assert ask(llm, model="twin") == first
    with pytest.raises(RequestError, match=r"The model .a. is not served"):
        ask(llm, model="a")
    with pytest.raises(SetupError, match="no adapter is loaded under the name 'a'"):
        llm.unload_adapter("a")
    llm.unload_adapter("twin")
    assert not llm._host.engine._adapters


def test_a_reply_scored_as_a_prompt_has_the_logprobs_that_it_was_sampled_with(llm):
    sampled, _ = ask(llm, model="a")
    (scored,) = llm.generate(PROMPT + sampled.token_ids, model="a", prompt_logprobs=1, max_tokens=0)
    assert scored.prompt_logprobs[len(PROMPT) - 1 :] == sampled.logprobs


def test_a_call_keeps_the_adapter_that_it_began_with(llm, adapters, monkeypatch):
    expected, plan = ask(llm, model="a"), llm._host.service.plan

    async def replace_meanwhile(*arguments):
        await asyncio.to_thread(llm.load_adapter, "a", adapters["b"])
        return await plan(*arguments)

    monkeypatch.setattr(llm._host.service, "plan", replace_meanwhile)
    assert llm.generate([PROMPT] * 2, each=[{}, {}], model="a", **FIELDS) == [expected[0]] * 2
    assert len(llm._host.engine._adapters) == 1


def test_new_weights_give_what_a_fresh_load_would(llm, base, adapters, trained, fresh):
    (model, folder), before = trained, ask(llm)
    for wrong, message in [
        (((name, tensor * torch.nan) for name, tensor in model.named_parameters()), "not finite"),
        (model, r"named_parameters\(\), not LlamaForCausalLM"),
        (adapters["a"], "load it as an adapter"),
    ]:
        with pytest.raises(SetupError, match=message):
            llm.update_weights(wrong)
    assert ask(llm) == before

    with a_trainers_defaults():
        llm.update_weights(model.named_parameters())
    assert [ask(llm)[0], ask(llm, model="a")[0]] == [ask(fresh)[0], ask(fresh, model="a")[0]]
    assert before[1] != ask(llm)[1] == llm.system_fingerprint
    llm.update_weights(base)
    assert ask(llm) == before
    with a_trainers_defaults():
        llm.update_weights(folder)
    assert ask(llm) == ask(fresh)


def test_running_calls_end_on_the_old_weights_and_later_ones_wait_for_the_new(llm, trained, fresh):
    old, host = ask(llm), llm._host
    with ThreadPoolExecutor(3) as threads, held_steps(host.engine, after=5):
        unread = llm.stream(PROMPT, **FIELDS)
        pieces = [next(unread)]
        running = threads.submit(llm.generate, [PROMPT] * 6, each=[{}] * 6, **FIELDS)  # more than the slots
        wait_for(lambda: len(host.service.backend._generations) == 7)
        update = threads.submit(llm.update_weights, trained[1])
        wait_for(host.service.backend._admission.locked)
        later = threads.submit(ask, llm)
        wait_for(lambda: host.service.backend._admission._waiters)
    update.result()
    assert [(reply, reply.system_fingerprint) for reply in running.result()] == [old] * 6
    assert later.result() == ask(fresh)
    pieces += unread
    assert [logprob for piece in pieces for logprob in piece.logprobs] == old[0].logprobs
    assert {piece.system_fingerprint for piece in pieces} == {old[1]}


def test_an_update_that_ctrl_c_interrupts_is_not_lost_under_the_next(llm, trained, fresh):
    first, *others = trained[0].named_parameters()
    backend = llm._host.service.backend

    def interrupt():
        wait_for(backend._admission.locked)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(2) as threads, held_steps(llm._host.engine):
        threads.submit(ask, llm)
        wait_for(lambda: backend._generations)
        threads.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.update_weights(others)
        update = threads.submit(llm.update_weights, [first])
    update.result()
    interrupted = ask(llm)
    llm.update_weights(trained[0].named_parameters())
    assert interrupted == (ask(fresh)[0], llm.system_fingerprint)
