"""The Python API, and the behaviour that it shares with the HTTP routes."""

import asyncio
import codecs
import gc
import json
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

from harness.checkpoints import tiny_checkpoint
from harness.servers import wait_for
from harness.tokenizers import byte_level_tokenizer, reasoning_tokenizer, sentencepiece_tokenizer
from sameseed import LLM, RequestError, SetupError
from tests.api.client import user
from tests.support.models import END, WEATHER, closed


@pytest.fixture(scope="module")
def tokenizer():
    return byte_level_tokenizer()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, max_model_len=300, max_slots=16)


def with_generation_config(folder, **config):
    path = tiny_checkpoint(folder, tokenizer=byte_level_tokenizer())
    (path / "generation_config.json").write_text(json.dumps(config))
    return LLM(path, max_slots=2)


def test_importing_is_light():
    code = "import sys; from sameseed import *; print({'torch', 'transformers', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("prompt", "given", "max_tokens", "min_tokens", "most", "least"),
    [(200, 0, 50, 10, 50, 10), (50, 30, 200, 100, 170, 70), (100, 190, 200, 5, 10, 0)],
)
def test_a_continuations_budgets_describe_the_whole_reply(
    llm, prompt, given, max_tokens, min_tokens, most, least
):
    fields = {"completion_token_ids": [9] * given, "max_tokens": max_tokens, "min_tokens": min_tokens}
    (longest,) = llm.generate([8] * prompt, **fields, logit_bias={END: -100})
    (shortest,) = llm.generate([8] * prompt, **fields, logit_bias={END: 100})
    assert (len(longest.token_ids), longest.finish_reason) == (most, "length")
    assert (shortest.token_ids.index(END), shortest.finish_reason) == (least, "stop")


def test_a_continuation_that_does_not_fit_gives_the_numbers(llm):
    with pytest.raises(
        RequestError, match=r"310 tokens.*300 tokens.*260 in prompt and 50 in completion_token_ids"
    ):
        llm.generate([8] * 260, completion_token_ids=[9] * 50, max_tokens=200, min_tokens=5)


@pytest.mark.parametrize(
    ("prompt", "given", "reason"),
    [(5, [9] * 20, "length"), (5, [9] * 30, "length"), (290, [9] * 10, "length"), (5, [9, END], "stop")],
)
def test_a_reply_that_is_over_continues_with_nothing(llm, prompt, given, reason):
    (reply,) = llm.generate([8] * prompt, completion_token_ids=given, max_tokens=20)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [], reason)


@pytest.mark.parametrize("markers", ["added", "spelled"])
def test_a_reply_cut_at_any_token_continues_exactly(tmp_path, markers):
    """The cuts fall inside characters, the reasoning, its end marker and the stop string."""
    llm = LLM(
        tiny_checkpoint(tmp_path, tokenizer=reasoning_tokenizer(markers=markers, opened=True)), max_slots=2
    )
    fields = {
        "seed": 4,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "reasoning_max_tokens": 6,
        "logprobs": True,
    }
    fields |= {
        "structured_outputs": {"regex": "[一-龥]{4}X=Y=Z.*"},
        "stop": "X=Y=Z",
        "logit_bias": {END: -100},
    }
    (unbroken,) = llm.chat(user("Hi"), **fields)
    assert (len(unbroken.text), unbroken.stop_reason, unbroken.reasoning_capped) == (4, "X=Y=Z", True)
    for cut in range(len(unbroken.token_ids)):
        (rest,) = llm.chat(user("Hi"), **fields, completion_token_ids=unbroken.token_ids[:cut])
        assert (rest.token_ids, rest.logprobs) == (unbroken.token_ids[cut:], unbroken.logprobs[cut:])
        given = codecs.utf_8_decode(
            b"".join(llm._host.service.model.vocabulary.pieces[t] for t in unbroken.token_ids[:cut]),
            "replace",
        )[0]
        answered = len(unbroken.reasoning + "</think>")
        assert rest.reasoning == unbroken.reasoning[len(given) :]
        assert rest.text == unbroken.text[max(len(given) - answered, 0) :]
        assert (rest.finish_reason, rest.reasoning_capped) == ("stop", True)


def test_effort_none_closes_reasoning_that_the_template_opens_regardless(tmp_path):
    model = tiny_checkpoint(tmp_path, tokenizer=reasoning_tokenizer())
    llm = LLM(model, chat_template="{# </think> #}{{ messages[0].content }}<think>", max_slots=2)
    fields = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
    assert llm.chat(user("Hi"), **fields)[0].reasoning
    assert not llm.chat(user("Hi"), **fields, reasoning_effort="none")[0].reasoning


def test_sampled_replies_fit_their_schemas_and_continue(llm):
    schemas = [
        WEATHER,
        {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 500}, "maxItems": 4},
        closed(
            name={"type": "string", "maxLength": 5}, code={"type": "string", "pattern": "^[A-Z]{2}[0-9]$"}
        ),
        {"anyOf": [{"type": "null"}, closed(next={"$ref": "#"})]},
        {"type": "object"},
    ]
    finished = 0
    for schema in schemas:
        fields = {"structured_outputs": {"json": schema}, "max_tokens": 80}
        replies = llm.generate("Hi", **fields, seed=1, n=40)
        for index, reply in enumerate(replies):
            if reply.finish_reason == "stop":
                jsonschema.validate(json.loads(reply.text), schema)
                finished += 1
            if index % 8 == 0:
                cut = (index + 3) % len(reply.token_ids)
                (rest,) = llm.generate(
                    "Hi", **fields, seed=reply.seed, completion_token_ids=reply.token_ids[:cut]
                )
                assert rest.token_ids == reply.token_ids[cut:]
    assert finished > 120


def test_one_seed_does_not_lean_across_prompts(llm):
    prompts = [[3 + index % 100, 3 + index // 100] for index in range(500)]
    replies = llm.generate(prompts, seed=1, max_tokens=1, allowed_token_ids=[7, 8], temperature=1e6)
    assert 200 < sum(reply.token_ids == [7] for reply in replies) < 300


def test_the_stop_string_that_ends_first_wins(llm):
    replies = llm.generate("Hi", structured_outputs={"choice": ["abcd"]}, stop=["abcd", "bc"], seed=1, n=16)
    assert len({tuple(reply.token_ids) for reply in replies}) > 1
    assert {(reply.text, reply.stop_reason) for reply in replies} == {("a", "bc")}


def test_several_end_tokens(tmp_path):
    llm = with_generation_config(tmp_path, eos_token_id=[2, 0])

    def outcome(**fields):
        (reply,) = llm.generate("Hi", logit_bias={0: 100}, max_tokens=8, **fields)
        return len(reply.token_ids), reply.finish_reason

    assert [outcome(), outcome(min_tokens=4), outcome(ignore_eos=True)] == [
        (1, "stop"),
        (5, "stop"),
        (8, "length"),
    ]


def test_the_generation_config_gives_the_defaults(tmp_path):
    llm = with_generation_config(tmp_path, temperature=0.5, top_k=3, repetition_penalty=1.5, top_p=None)

    def ids(**fields):
        return llm.generate("Hi", seed=1, max_tokens=20, ignore_eos=True, **fields)[0].token_ids

    assert ids() == ids(temperature=0.5, top_k=3, repetition_penalty=1.5) != ids(top_k=-1)
    with pytest.raises(SetupError, match=r"generation_config.json.*top_p"):
        with_generation_config(tmp_path, top_p=7)


def test_sentencepiece_keeps_spaces_and_one_bos(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    llm = LLM(tiny_checkpoint(tmp_path, tokenizer=tokenizer), max_slots=2)
    fields = {"max_tokens": 2, "logit_bias": {tokenizer.convert_tokens_to_ids("▁cat"): 100}}
    rendered = tokenizer.apply_chat_template(user("Hi"), tokenize=False)
    replies = llm.generate(["Hi", "", rendered], **fields) + llm.chat(user("Hi"), **fields)
    replies += llm.chat(user("Hi"), **fields, add_special_tokens=True)
    for reply in replies:
        assert (reply.text, reply.prompt_token_ids[0], reply.prompt_token_ids.count(1)) == (" cat cat", 1, 1)


def test_an_empty_prompt_needs_a_bos(tmp_path, tokenizer):
    llm = LLM(tiny_checkpoint(tmp_path, tokenizer=tokenizer, bos_token_id=None), max_slots=2)
    with pytest.raises(RequestError, match="prompt is empty"):
        llm.generate("")
    assert llm.generate("Hi", max_tokens=1)[0].token_ids


def test_python_values_are_checked_like_json(llm):
    (plain,) = llm.generate([5, 6], seed=1, max_tokens=4, stop=["x"])
    assert llm.generate(np.array([5, 6]), seed=np.int64(1), max_tokens=4, stop=("x",)) == [plain]
    assert llm.generate("Hi", max_tokens=1, logit_bias={np.int64(9): np.float32(100)})[0].token_ids == [9]
    for fields, message in [
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"max_token": 3}, "Did you mean max_tokens"),
        ({"stop": object()}, "type object"),
        ({"logit_bias": {(1, 2): 5}}, "not tuple"),
        ({"stream": True}, "stream"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate("Hi", **fields)


def test_a_failed_call_leaves_nothing_running(llm):
    before = llm._host.engine.stats().prompt_tokens
    with pytest.raises(RequestError):
        llm.generate([[5]] * 40, n=128, allowed_token_ids=[END], min_tokens=1)
    assert len(llm.generate("Hi", max_tokens=2, ignore_eos=True)[0].token_ids) == 2
    assert llm._host.engine.stats().prompt_tokens - before < 40 * 128


def test_ctrl_c_ends_a_call_and_spoils_no_other(llm):
    fields = {"seed": 1, "ignore_eos": True}
    before, steps = llm.generate([7] * 99, **fields, max_tokens=5), llm._host.engine.stats().steps

    def interrupt():
        wait_for(lambda: llm._host.engine.stats().steps > steps)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[7] * 99] * 8, **fields, n=128)
    assert llm.generate([7] * 99, **fields, max_tokens=5) == before
    assert (
        llm._host.engine.stats().steps - steps < 8 * 128 * 201 / 16
    )  # what the whole call takes on 16 slots


def test_threads_get_what_they_would_alone(llm):
    def answer(seed):
        return llm.generate("Hi", seed=seed, n=2, max_tokens=40, ignore_eos=True)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(answer, range(16))) == list(map(answer, range(16)))


def test_a_call_works_inside_a_running_event_loop(llm):
    async def notebook_cell():
        return llm.generate("Hi", seed=1, max_tokens=4)

    assert asyncio.run(notebook_cell()) == llm.generate("Hi", seed=1, max_tokens=4)


def test_an_engine_that_raises_fails_the_call(llm, monkeypatch):
    monkeypatch.setattr(llm._host.engine, "step", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate("Hi")
    monkeypatch.undo()
    assert len(llm.generate("Hi", max_tokens=2, ignore_eos=True)[0].token_ids) == 2


def test_the_servers_limit_on_sequences_does_not_apply(llm):
    assert len(llm.generate([[5]] * 1025, max_tokens=1)) == 1025


def test_dropping_it_frees_the_engine_and_ends_its_threads(folder):
    threads_before = set(threading.enumerate())
    llm = LLM(folder, max_slots=2)
    llm.generate("Hi", max_tokens=2, logit_bias={5: 1})
    engine, threads = weakref.ref(llm._host.engine), set(threading.enumerate()) - threads_before
    threads = [thread for thread in threads if not thread.name.startswith("Thread-")]  # not tqdm's monitor
    gc.disable()  # a cycle would hold a GPU's memory until the next collection
    try:
        del llm
        wait_for(lambda: engine() is None and not any(thread.is_alive() for thread in threads), seconds=30)
    finally:
        gc.enable()


def test_several_conversations_get_what_they_would_alone(llm):
    conversations, fields = [user("Hi"), user("The cat")], {"seed": 1, "n": 2, "max_tokens": 6}
    alone = [reply for conversation in conversations for reply in llm.chat(conversation, **fields)]
    assert llm.chat(conversations, **fields) == alone
    with pytest.raises(RequestError, match="completion_token_ids needs one"):
        llm.chat(conversations, completion_token_ids=[9])


def test_results_keep_roles_alternating_in_a_template_without_tools(folder, tokenizer):
    like_gemmas = (
        "{% for message in messages %}{% if (message.role == 'user') != (loop.index0 is even) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{{ message.content }}|{% endfor %}"
    )
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("weather", "roll")]
    results = [{"role": "tool", "content": content} for content in ("sunny", "6")]
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": calls}, *results, *user("So?")]
    (reply,) = LLM(folder, chat_template=like_gemmas, max_slots=2).chat(messages, max_tokens=1)
    last_turn = tokenizer.decode(reply.prompt_token_ids).split("|")[2]
    assert last_turn == "The function returned: sunny\n\nThe function returned: 6\n\nSo?"


def test_padding_rows_are_outside_the_vocabulary(tmp_path, tokenizer):
    size = len(tokenizer)
    llm = LLM(tiny_checkpoint(tmp_path, "gpt2", tokenizer=tokenizer, vocab_size=4 * size), max_slots=2)
    (reply,) = llm.generate("Hi", temperature=0, max_tokens=20, logprobs=1)
    assert max(reply.token_ids) < size
    for fields in ({"logit_bias": {size: 1}}, {"allowed_token_ids": [size]}, {"stop_token_ids": [size]}):
        with pytest.raises(RequestError, match=next(iter(fields))):
            llm.generate("Hi", **fields)


def test_server_settings_reach_the_request(folder, tokenizer, tmp_path):
    (tmp_path / "template.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    (tmp_path / "key").write_text("42")
    settings = {
        "chat_template": str(tmp_path / "template.jinja"),
        "watermark_key_file": str(tmp_path / "key"),
    }
    llm = LLM(folder, **settings, watermark_enforce=True, unknown_fields="warn", max_slots=2)
    with pytest.warns(UserWarning, match="colour") as warned:
        (reply,) = llm.chat(
            user("you"), chat_template_kwargs={"greeting": "Hi"}, max_tokens=9, min_tokens=9, colour=1
        )
    assert warned.pop(UserWarning).filename == __file__
    assert (tokenizer.decode(reply.prompt_token_ids), reply.watermarked) == ("Hi you", True)
    with pytest.raises(RequestError, match="watermarking"):
        llm.generate("Hi", watermarking=False)
    for template in ("{% if %}", "missing.jinja"):
        with pytest.raises(SetupError, match="chat_template"):
            LLM(folder, chat_template=template)


@pytest.mark.parametrize("setting", [{"replicas": 2}, {"request_timeout": 5}, {"port": 8001}], ids=str)
def test_settings_that_need_a_server_are_refused(folder, setting):
    with pytest.raises(SetupError, match=f"{next(iter(setting))} has no effect in LLM"):
        LLM(folder, **setting)
