"""Every family with every control, through `LLM`."""

import pytest

from sameseed import LLM, detect_watermark
from tests.released.cases import CASES, CHAT_CASES, MARKED, MARKED_REPEATS, MESSAGES, PLAIN, PROMPT
from tests.released.models import MODELS
from tests.released.record import assert_released, summary

pytestmark = pytest.mark.released


def load(folder, **settings):
    return LLM(folder, device="cpu", threads=1, kv_cache_tokens=2048, **settings)


def generate(llm, fields):
    return [summarize(reply) for reply in llm.generate(PROMPT, logprobs=2, **fields)]


def chat(llm, fields):
    return [summarize(reply) for reply in llm.chat(MESSAGES, logprobs=True, top_logprobs=2, **fields)]


def summarize(reply):
    return summary(
        ids=reply.token_ids,
        finish=reply.finish_reason,
        text=reply.text,
        reasoning=reply.reasoning,
        calls=[[call.id, call.name, call.arguments] for call in reply.tool_calls],
        logprobs=[entry.value for entry in reply.logprobs],
        alternatives=[(entry.rank, entry.top) for entry in reply.logprobs],
        prompt_logprobs=[(entry.value, entry.rank, entry.top) for entry in reply.prompt_logprobs],
    )


@pytest.mark.parametrize("model", MODELS)
def test_each_control_gives_the_released_reply(models, model):
    llm = load(models / model)
    speculating = load(models / model, speculate=3, step_tokens=16, prefix_cache=False)
    # Chat shares the sampler with plain prompts, so one model is enough to try each control in a chat.
    for ask, cases in ((generate, CASES), (chat, CHAT_CASES | (CASES if model == "qwen3" else {}))):
        for name, case in cases.items():
            reply = ask(llm, case.fields)
            assert not case.control or reply != ask(llm, PLAIN | case.setup), f"{name} changes nothing"
            assert_released(f"{model}/{ask.__name__}/{name}", reply)
            assert ask(speculating, case.fields) == reply, name


@pytest.mark.parametrize("algorithm", ["gumbel", "dual_key_gumbel"])
@pytest.mark.parametrize("model", ["llama", "qwen3"])
def test_a_watermark_gives_the_released_reply(models, key_file, model, algorithm):
    settings = {"watermark_key_file": key_file, "watermark_algorithm": algorithm}
    llm = load(models / model, **settings, speculate=3)
    for ask in (generate, chat):
        for name, case in (("marked", MARKED), ("marked_repeats", MARKED_REPEATS)):
            reply = ask(llm, case.fields)
            assert reply != ask(llm, case.fields | {"watermarking": False})
            assert_released(f"{model}/{ask.__name__}/{name}/{algorithm}", reply)

    found = detect_watermark(generate(llm, MARKED.fields)[0]["ids"], **settings)
    assert found.is_watermarked
    score = {"score": round(found.score, 6), "tokens": found.num_scored_tokens}  # NumPy's log varies by CPU
    assert_released(f"{model}/detect/{algorithm}", [score])


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("dtype", "bfloat16"),
        ("dtype", "float16"),
        ("watermark_alpha", 0.5),
        ("watermark_context_width", 2),
        ("watermark_dedup", "none"),
        ("watermark_history", 3),
        ("watermark_short_context", "pad"),
    ],
)
def test_a_setting_that_changes_replies_gives_the_released_one(models, key_file, setting, value):
    marking = {"watermark_key_file": key_file, "watermark_algorithm": "dual_key_gumbel"}
    reply = generate(load(models / "qwen3", **marking, **{setting: value}), MARKED_REPEATS.fields)
    assert reply != generate(load(models / "qwen3", **marking), MARKED_REPEATS.fields)
    assert_released(f"qwen3/generate/{setting}={value}", reply)
