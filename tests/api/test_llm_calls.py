"""The ways of calling an `LLM`: fields for each prompt, streams, threads, progress and closing."""

import os
import pickle
import pty
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import tiny_checkpoint
from harness.servers import wait_for
from sameseed import LLM, Reply, RequestError, SetupError
from sameseed.llm import progress
from tests.api.client import user
from tests.support.engines import held_steps
from tests.support.models import END, WEATHER, agent_tokenizer

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
LONG = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return tiny_checkpoint(folder, tokenizer=agent_tokenizer(), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, max_slots=8, unknown_fields="warn", request_defaults={"top_k": 50}) as llm:
        yield llm


def test_each_prompt_gets_what_its_own_call_would(llm):
    shared = {"seed": 1, "max_tokens": 6, "logit_bias": {END: -100}, "top_k": 9, "logprobs": 1}
    each = [
        {},
        {"seed": 2, "n": 3, "temperature": 0.5, "top_k": 50},
        {"structured_outputs": {"regex": "[ab]{3}"}, "logit_bias": {}},
        {"completion_token_ids": [9, 9], "logprobs_mode": "processed_logprobs"},
        {"max_tokens": 0, "prompt_logprobs": 2},
    ]
    prompts = ["Hi", [5, 6], "Hi", "The cat", "The dog"]
    alone = [llm.generate(prompt, **shared | own) for prompt, own in zip(prompts, each, strict=True)]
    assert llm.generate(prompts, each=each, **shared) == [reply for replies in alone for reply in replies]
    (shorter,) = llm.generate("Hi", each=[{"max_completion_tokens": 2, "seed": None}], **shared)
    assert shorter.token_ids == alone[0][0].token_ids[:2]


def test_each_conversation_may_have_its_own_tools_and_logprobs(llm):
    shared = {"seed": 1, "max_tokens": 80, "logprobs": True, "reasoning_effort": "none"}
    each = [{"tools": TOOLS, "tool_choice": "required"}, {"top_logprobs": 2}, {"logprobs": False}]
    chats = [user("Hi"), user("The cat"), user("Hi")]
    replies = llm.chat(chats, each=each, **shared)
    assert replies == [llm.chat(chat, **shared | own)[0] for chat, own in zip(chats, each, strict=True)]
    assert replies[0].tool_calls[0].name == "weather"
    assert (len(replies[1].logprobs[0].top), replies[2].logprobs) == (2, [])


@pytest.mark.parametrize(
    ("each", "message", "param"),
    [
        ([{}], "each has a length of 1, and the number of prompts is 2", "each"),
        ({"seed": [1, 2]}, "each must be a list with a dict", "each"),
        ([{}, None], "each must be a list with a dict", "each"),
        ([{}, {"top_p": 2}], r"each\[1\]: top_p", "top_p"),
        ([{}, {"prompt": "Hi"}], r"each\[1\]: prompt is the first argument", "prompt"),
        ([{}, {"model": "other"}], r"each\[1\]: The model .other. is not served", "model"),
        ([{}, {"max_completion_tokens": 0}], r"each\[1\]: max_completion_tokens", "max_completion_tokens"),
    ],
)
def test_a_wrong_entry_is_named_before_any_prompt_runs(llm, each, message, param):
    steps = llm._host.engine.stats().steps
    with pytest.raises(RequestError, match=message) as refusal:
        llm.generate(["Hi", "Ho"], each=each)
    assert (refusal.value.param, llm._host.engine.stats().steps) == (param, steps)


def test_unknown_fields_are_reported_at_the_callers_line(llm):
    with pytest.warns(UserWarning, match="Unknown fields") as warned:  # noqa: PT031
        llm.generate(["Hi", "Ho"], each=[{"size": 1}] * 2, colour=1, max_tokens=1)
        llm.stream("Hi", shape=1)
    assert [(str(each.message), each.filename) for each in warned] == [
        ("Unknown fields: colour, size", __file__),
        ("Unknown fields: shape", __file__),
    ]


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        ("Hi", {"structured_outputs": {"regex": "[一-龥]{4}X=Y.*"}, "stop": "X=Y", "logprobs": 2}),
        ([5, 6, 7], {"prompt_logprobs": 1}),
        (user("Hi"), {"tools": TOOLS, "tool_choice": "required", "reasoning_max_tokens": 5}),
    ],
    ids=["text", "ids", "chat"],
)
def test_a_streams_pieces_join_to_the_reply(llm, prompt, fields):
    fields = fields | {"seed": 3, "max_tokens": 80}
    (whole,) = (llm.chat if "tools" in fields else llm.generate)(prompt, **fields)
    *earlier, last = llm.stream(prompt, **fields)
    joined = vars(last).copy()
    for piece in reversed(earlier):
        assert (piece.finish_reason, piece.system_fingerprint) == (None, llm.system_fingerprint)
        for name in ("text", "reasoning", "token_ids", "tool_calls", "logprobs", "prompt_token_ids"):
            joined[name] = getattr(piece, name) + joined[name]
        joined["prompt_logprobs"] = piece.prompt_logprobs + joined["prompt_logprobs"]
    assert earlier
    assert Reply(**joined) == whole == pickle.loads(pickle.dumps(whole))


def test_a_stream_yields_before_its_reply_ends_and_closing_it_cancels(llm):
    engine = llm._host.engine
    before = engine.stats().reply_tokens
    with held_steps(engine, after=5):
        stream = llm.stream("Hi", allowed_token_ids=[70], **LONG)
        assert next(stream).token_ids == [70]
        stream.close()
        wait_for(lambda: not llm._host.service.backend._generations)
    wait_for(lambda: engine.idle)
    assert engine.stats().reply_tokens - before <= 6


def test_a_stream_refuses_several_replies_and_raises_what_a_call_would(llm):
    with pytest.raises(RequestError, match="n asks for several"):
        llm.stream("Hi", n=2)
    with pytest.raises(RequestError, match="prompt asks for several"):
        llm.stream(["Hi", "Ho"])
    with pytest.raises(RequestError, match="no token to choose"):
        list(llm.stream("Hi", allowed_token_ids=[END], min_tokens=1))


def test_calls_from_several_threads_share_the_steps(llm):
    engine, backend = llm._host.engine, llm._host.service.backend
    before = engine.stats().steps
    with ThreadPoolExecutor(4) as threads, held_steps(engine):
        calls = [threads.submit(llm.generate, "Hi", seed=seed, **LONG) for seed in range(4)]
        wait_for(lambda: len(backend._generations) == 4)
    assert [len(call.result()[0].token_ids) for call in calls] == [200] * 4
    assert engine.stats().steps - before < 210


def test_a_long_call_shows_progress_only_on_a_terminal(llm, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # as many a CI sets it, for a log
    fields = {"each": [{"max_tokens": 3}, {}], "seed": 1, **LONG}
    expected = llm.generate(["Hi", "Ho"], **fields)
    assert capsys.readouterr() == ("", "")

    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    with open(screen, "rb") as reader, open(terminal, "w") as writer, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stderr", writer)
        shown = bytearray()

        def shows_one_reply():
            shown.extend(reader.read() or b"")
            return b"1/2 replies, 35 tokens" in re.sub(rb"\x1b\[[\d;]*m", b"", shown)

        with ThreadPoolExecutor(1) as threads, held_steps(llm._host.engine, after=40):
            call = threads.submit(llm.generate, ["Hi", "Ho"], **fields)
            wait_for(shows_one_reply)
        assert call.result() == expected
        assert sys.stderr is writer


def test_closing_ends_the_calls_and_frees_the_memory_whatever_still_refers_to_it(folder):
    threads_before = set(threading.enumerate())
    with ThreadPoolExecutor(1) as threads, LLM(folder, max_slots=2) as llm:
        engine = llm._host.engine
        tensors = [engine.runner.logits, engine.runner._caches[0].keys, engine.decoder.head.matrix.data]
        tensors = [weakref.ref(tensor) for tensor in tensors]
        with pytest.raises(RequestError) as refused_request:
            llm.generate("Hi", allowed_token_ids=[END], min_tokens=1)
        with pytest.raises(SetupError) as refused_update:
            llm.update_weights({"model.norm.weight": engine.runner.logits[0].clone()})
        unread, loop_thread = llm.stream("Hi"), llm._host._thread
        with held_steps(engine, after=5):
            stream = llm.stream("Hi", allowed_token_ids=[70], **LONG)
            next(stream)
            call = threads.submit(llm.generate, "Hi", **LONG)
            wait_for(lambda: len(llm._host.service.backend._generations) == 2)
            closer = threading.Thread(target=llm.close)
            closer.start()
            loop_thread.join()
        closer.join()
    assert [tensor() for tensor in tensors] == [None] * 3
    assert refused_request.tb
    assert refused_update.tb
    for use in (call.result, lambda: list(stream), lambda: next(unread), lambda: llm.generate("Hi")):
        with pytest.raises(RuntimeError, match="has been closed"):
            use()
    ours = [each for each in set(threading.enumerate()) - threads_before if each.name.startswith("sameseed")]
    wait_for(lambda: not any(thread.is_alive() for thread in ours), seconds=10)
