"""Run by .ci/shipping. Every chat template that trl ships, whose own turn stands in for its model's reply."""

import json
import re

import pytest

from sameseed.core.errors import RequestError
from sameseed.frontend.chat.formats import FORMATS
from tests.api.client import user
from tests.support.chats import REAL_TEMPLATES, calls_of, chats_by_template, exchange, tool
from tests.support.models import closed

EXPECTED = {
    "hermes": r"qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_instruct.*|_thinking.*)?",
    "qwen_xml": r"qwen3_(5|6|8|coder).*|nemotron.*",
    "llama3": r"llama3_[12]",
    "mistral_args": r"mistral_(large|medium).*",
    "harmony": r"gptoss",
    "gemma4": r"gemma4.*|diffusion_gemma",
    "glm45": r"glm4moe|laguna(_v2)?",
    "glm47": r"glm4_7|glm5.*|laguna_v[34]",
    "deepseek_v3": r"deepseekv3(_v2|_v4)?",
    "deepseek_v31": r"deepseekv3_v[56]",
    "deepseek_v41": r"deepseekv4_1.*",
    "lfm2": r"lfm2_(2_5.*|v2)",
    "olmo3": r"olmo3_instruct.*",
}
FORMAT_OF = {name: key for name in REAL_TEMPLATES for key in EXPECTED if re.fullmatch(EXPECTED[key], name)}
REFUSED = [name for name in REAL_TEMPLATES if name not in FORMAT_OF]
# These show only content that comes in parts, with images, and so none of ours.
FOR_IMAGES = ("idefics2", "idefics3", "llava_next", "smolvlm")
# Their models write Python's quotes, which are read, but which the grammar replaces with JSON's.
WRITE_PYTHON = r"lfm2.*|qwen3_coder_v2"

EDIT = {
    "code": "  if a < b:\n    c = [1]\n",
    "digits": "007",
    "line": 12,
    "more": {"tags": ["x", 1.5]},
    "save": True,
}
TYPES = {"code": "string", "digits": "string", "line": "integer", "more": "object", "save": "boolean"}
TOOLS = [
    tool("edit-file", closed(**{key: {"type": kind, "description": key} for key, kind in TYPES.items()})),
    tool("edit", closed(key={"type": "string", "description": "key"})),
]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return chats_by_template(tmp_path_factory.mktemp("families"))


def turn_in_its_own_words(under, turn):
    """What the template writes after the prompt, and then an end token."""
    prompt = under.prompt(user("Hi"), tools=TOOLS, **THINKING)
    whole = under.prompt([*user("Hi"), *turn], tools=TOOLS, add_generation_prompt=False, **THINKING)
    if not whole.startswith(prompt):  # DeepSeek's opens reasoning, but leaves it out of the history
        prompt = prompt.rstrip().removesuffix("<think>")
        whole = whole.replace(prompt + "</think>", prompt).replace(prompt, prompt + "</think>")
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt) + "<|im_end|>"


@pytest.mark.parametrize("name", FORMAT_OF)
def test_calls_are_read_back_and_fit_the_grammar(chats, name):
    under = chats(name)
    tool_format = under.model.template.traits.tool_format
    assert tool_format is FORMATS[FORMAT_OF[name]]
    calls = [("edit-file", EDIT), ("edit", {"key": "true"})][: 1 + tool_format.parallel]
    written = turn_in_its_own_words(under, exchange(calls, reasoning="Let me see"))
    for tool_choice in ["auto"] if re.fullmatch(WRITE_PYTHON, name) else ["auto", "required"]:
        if tool_choice == "required" and not under.model.separator:
            written = written.replace("</think>\n<", "</think><")  # a line break that answers do not have
        written = written.lstrip("\n") if tool_choice == "required" else written
        choice = under.reply(user("Hi"), written, tools=TOOLS, tool_choice=tool_choice, **THINKING)
        assert (calls_of(choice), choice.whole().text, choice.finish_reason) == (calls, "", "tool_calls")
        assert choice.whole().reasoning.strip() == "Let me see" * ("Let me see" in written)


@pytest.mark.parametrize("name", FORMAT_OF)
def test_an_answer_is_only_its_text(chats, name):
    under = chats(name)
    written = turn_in_its_own_words(
        under, [{"role": "assistant", "content": "Yes", "reasoning": "Let me see"}]
    )
    whole = under.reply(user("Hi"), written, tools=TOOLS, **THINKING).whole()
    assert (whole.text.rstrip(), whole.calls) == ("Yes", [])


@pytest.mark.parametrize("name", REFUSED)
def test_auto_is_refused_where_no_format_reads_a_call_back(chats, name):
    with pytest.raises(RequestError, match=r'"auto" does not work.*(no format that we know|has no tools)'):
        chats(name).plan(user("Hi"), tools=TOOLS)


@pytest.mark.parametrize("name", [name for name in REAL_TEMPLATES if name not in FOR_IMAGES])
def test_nothing_in_the_history_is_dropped(chats, name):
    calls = exchange(
        [("edit", json.dumps({"key": "first"})), ("edit", '{"key": "second')], "Wait", reasoning="Hmm"
    )
    for index, call in enumerate(calls[0]["tool_calls"]):
        call["id"] = calls[1 + index]["tool_call_id"] = f"toolu_0{index}"
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "developer", "content": "Be kind"},
        *user("Please"),
        *calls,
        {"role": "system", "content": "Hurry"},
        {"role": "assistant", "content": "Done"},
        *user("Thanks"),
    ]
    bare = [{"type": "function", "function": {"name": "bare_tool"}}]
    prompt = chats(name).prompt(messages, tools=TOOLS + bare, tool_choice="required")
    texts = ["edit-file", "bare_tool", "first", "second", *(message["content"] for message in messages)]
    assert [text for text in texts if text not in prompt] == []
