"""Reasoning under real chat templates: separators, headers, budgets, stop strings, grammars and cuts."""

import json

import pytest

from sameseed.core.errors import RequestError
from sameseed.core.tokens.scanner import LENGTH
from sameseed.frontend.body.fields import Fields
from sameseed.frontend.chat.formats import FORMATS
from sameseed.frontend.dialects.messages import Messages
from tests.api.client import user
from tests.support.chats import calls_of, exchange, tool
from tests.support.models import closed

TOOLS = [tool("roll", closed(sides={"type": "integer"}))]
SIX = [("roll", {"sides": 6})]
HERMES_CALL = '<tool_call>\n{"name": "roll", "arguments": {"sides": 6}}\n</tool_call>'
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.roll <|constrain|>json<|message|>{"sides": 6}<|call|>'
DEEPSEEK_CALL = FORMATS["deepseek_v3"].write(SIX)  # the toy tokenizer splits its tags into bytes
# What opens the reasoning, and what lies between it and the answer.
MARKERS = {
    "qwen3": ("<think>", "</think>\n\n"),
    "qwen3_5_think": ("", "</think>\n\n"),
    "glm4_7": ("", "</think>"),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]"),
    "gemma4_v10": ("<|channel>thought\n", "<channel|>"),
    "gptoss": (ANALYSIS, NEXT + FINAL),
}
each_marker = pytest.mark.parametrize("name", MARKERS)
with_or_without_tools = pytest.mark.parametrize("tools", [[], TOOLS], ids=["", "tools"])


def reply(under, written, **fields):
    return under.reply(user("Hi"), written + "<|im_end|>", reasoning_effort="high", **fields)


def parts(choice):
    return choice.whole().reasoning, choice.whole().text


@each_marker
@with_or_without_tools
def test_markers_belong_to_neither_part_and_match_no_stop_string(chats, name, tools):
    start, end = MARKERS[name]
    choice = reply(chats(name), f"{start}a\n\nb{end}Yes\n\nNo", stop=["\n\n", "a", "t"], tools=tools)
    assert (parts(choice), choice.stop_reason, choice.reasoning_tokens) == (("a\n\nb", "Yes"), "\n\n", 3)


@each_marker
@with_or_without_tools
def test_a_budget_closes_the_reasoning_and_a_grammar_holds_the_answer(chats, name, tools):
    (start, end), under = MARKERS[name], chats(name)
    fields = {"response_format": {"type": "json_object"}, "tools": tools}
    assert parts(reply(under, f"{start}!?{end}{{}}", **fields)) == ("!?", "{}")
    capped = reply(
        under, f"{start}!?{FINAL * (name == 'gptoss' and bool(tools))}{{}}", reasoning_max_tokens=2, **fields
    )
    assert (parts(capped), capped.reasoning_capped) == (("!?", "{}"), True)
    assert end in under.decode(capped.whole().token_ids)
    with pytest.raises(AssertionError, match="cannot go on 'Yes"):
        reply(under, f"{start}!?{end}Yes", **fields)


def test_only_the_templates_own_separator_is_dropped(chats):
    for written, text in [("\n\n\nYes", "\nYes"), ("\nYes", "Yes"), (" Yes", " Yes"), ("\n \nYes", " \nYes")]:
        assert parts(reply(chats("qwen3"), f"<think></think>{written}")) == ("", text)
    assert parts(reply(chats("qwen3"), "\n\nYes")) == ("", "\n\nYes")
    assert parts(reply(chats("glm4_7"), "</think>\n\nYes")) == ("", "\n\nYes")


@with_or_without_tools
def test_a_harmony_answer_may_come_without_reasoning(chats, tools):
    assert parts(reply(chats("gptoss"), f"{FINAL}Yes", stop="final", tools=tools)) == ("", "Yes")


def test_a_harmony_answer_can_be_continued(chats):
    messages = [*user("Hi"), {"role": "assistant", "content": "I want"}]
    choice = chats("gptoss").reply(messages, " to go<|return|>", continue_final_message=True, tools=TOOLS)
    assert parts(choice) == ("", " to go")


def test_gemma_reasons_on_after_a_result(chats):
    choice = chats("gemma4_v10").reply(
        [*user("Hi"), *exchange(SIX)], "Hmm<channel|>Yes<turn|>", tools=TOOLS, reasoning_effort="low"
    )
    assert parts(choice) == ("Hmm", "Yes")


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("qwen3", f"<think>a</think>\n\nSo < it.{HERMES_CALL}", ("a", "So < it.", SIX)),
        ("qwen3", f"<think>a\n{HERMES_CALL}\n{HERMES_CALL}\n", ("a", "", SIX * 2)),
        ("qwen3", f"<think>{HERMES_CALL} or no", (f"{HERMES_CALL} or no", "", [])),
        ("qwen3", f"<think>{HERMES_CALL}</think>No", (HERMES_CALL, "No", [])),
        ("qwen3", "<think>A <tool_call> tag", ("A <tool_call> tag", "", [])),
        (
            "gemma4_v10",
            "<|channel>thought\na<channel|><|tool_call>call:roll{sides:6}<tool_call|><|tool_response>",
            ("a", "", SIX),
        ),
        ("gptoss", f"{ANALYSIS}a{NEXT}{HARMONY_CALL}", ("a", "", SIX)),
        ("gptoss", HARMONY_CALL, ("", "", SIX)),
        ("gptoss", f"{ANALYSIS}a{NEXT}{FINAL}é", ("a", "é", [])),
        ("qwen3", "<think>a <🎲</think>So <🎲 it.", ("a <🎲", "So <🎲 it.", [])),
        ("deepseekv3", DEEPSEEK_CALL, ("", "", SIX)),
    ],
    ids=range(11),
)
def test_a_reply_cut_anywhere_shows_no_markup_and_continues_exactly(chats, name, written, expected):
    under, fields = chats(name), {"tools": TOOLS, "reasoning_effort": "high", "reasoning_max_tokens": -1}
    unbroken = under.reply(user("Hi"), written + "<|im_end|>", **fields)
    assert (*parts(unbroken), calls_of(unbroken)) == expected
    assert unbroken.finish_reason == ("tool_calls" if expected[2] else "stop")
    tokens = unbroken.whole().token_ids
    for cut in range(1, len(tokens)):
        head = under.read(under.plan(user("Hi"), **fields), tokens[:cut], LENGTH)
        plan = under.plan(user("Hi"), **fields, completion_token_ids=tokens[:cut])
        rest = under.read(plan, tokens[cut:], unbroken.finish)
        assert head.whole().token_ids + rest.whole().token_ids == tokens
        assert head.whole().calls + rest.whole().calls == unbroken.whole().calls
        for first, second, whole in zip(parts(head), parts(rest), parts(unbroken), strict=True):
            assert (first.removesuffix("\ufffd") + second).rstrip() == whole


def test_a_fragment_of_a_call_is_held_back_at_max_tokens(chats):
    under = chats("qwen2_5")
    for written in ("Sure <tool", 'Sure <tool_call>\n{"name": "ro'):
        choice = under.reply(user("Hi"), written, tools=TOOLS, max_tokens=len(under.encode(written)))
        assert (choice.whole().text, choice.finish_reason) == ("Sure", "length")


@with_or_without_tools
@pytest.mark.parametrize(("start", "expected"), [("<think>", ("a \ufffd", "")), ("", ("", "a \ufffd"))])
def test_a_reply_cut_inside_a_character_ends_in_a_replacement(chats, start, expected, tools):
    under, written = chats("qwen3"), f"{start}a 🎲"
    cut = {"max_tokens": len(under.encode(written)) - 1, "reasoning_max_tokens": -1}
    assert parts(reply(under, written, tools=tools, **cut)) == expected


def test_a_cut_json_answer_is_not_taken_for_a_llama_call(chats):
    under, written = chats("llama3_2"), '{"name": "Bob", "a'
    choice = under.reply(user("Hi"), written, tools=TOOLS, max_tokens=len(under.encode(written)))
    assert choice.whole().text == written


def test_a_strict_llama_call_may_have_its_tag_and_end_token(chats):
    written = '<|python_tag|>{"name": "roll", "parameters": {"sides": 6}}<|eom_id|>'
    strict = [tool("roll", TOOLS[0]["function"]["parameters"], strict=True)]
    for tool_choice in ("auto", "required"):
        choice = chats("llama3_1").reply(user("Hi"), written, tools=strict, tool_choice=tool_choice)
        assert (calls_of(choice), choice.finish_reason) == (SIX, "tool_calls")


def test_only_the_template_or_a_continued_message_opens_reasoning(chats):
    def is_open(name, messages, **fields):
        return chats(name).plan(messages, **fields).requests[0].reasoning.opened

    asked = user("What is <think> for?")
    assert not is_open("deepseek_r1_distill_v2", asked)  # whose turns are not marked by special tokens
    assert is_open("deepseek_r1_distill", asked)
    begun = {"role": "assistant", "content": "<think>Well"}
    assert is_open("deepseek_r1_distill_v2", [*asked, begun], continue_final_message=True)
    assert not is_open(
        "deepseek_r1_distill_v2", [*asked, begun | {"content": "It"}], continue_final_message=True
    )


def test_reasoning_effort_reaches_a_switch_that_is_named_thinking(chats):
    def ending(**fields):
        return chats("deepseekv3_v5").prompt(user("Hi"), **fields).rpartition("<｜Assistant｜>")[2]

    assert (ending(), ending(reasoning_effort="low"), ending(reasoning_effort="none")) == (
        "</think>",
        "<think>",
        "</think>",
    )
    assert ending(reasoning_effort="low", chat_template_kwargs={"thinking": False}) == "</think>"


def test_an_effort_that_the_template_lacks_is_refused_but_none_always_works(chats):
    with pytest.raises(RequestError, match="reasoning_effort of none, high, not low") as refusal:
        chats("mistral_medium_3_5").prompt(user("Hi"), reasoning_effort="low")
    assert refusal.value.param == "reasoning_effort"
    assert chats("deepseekv4_1_flash").prompt(user("Hi"), reasoning_effort="none").endswith("</think>")


@pytest.mark.parametrize(
    ("name", "fields", "effort"),
    [
        ("qwen3_8", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "xhigh"),
        ("qwen3_8", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ("qwen3_8", {"thinking": {"type": "disabled"}}, "none"),
        ("mistral_medium_3_5", {"output_config": {"effort": "low"}}, "high"),
        ("mistral_large_4", {"output_config": {"effort": "max"}}, "high"),
    ],
)
def test_anthropics_effort_becomes_the_nearest_that_the_template_takes(chats, name, fields, effort):
    model = chats(name).model
    body = Fields(json.dumps({"messages": user("Hi")} | fields).encode(), model.settings)
    conversation = Messages(body, model).query.conversation
    assert conversation.reasoning_effort == effort
    assert "Hi" in model.template.render(conversation, "messages")
