"""What a template would drop or refuse is rewritten, and all else is left as it is."""

import json
import re

import pytest

from harness.tokenizers import CHATML
from sameseed.core.errors import RequestError
from sameseed.frontend.chat.formats import FORMATS
from tests.api.client import user
from tests.support.chats import calls_of, exchange, real_template, tool
from tests.support.models import closed

TOOLS = [tool("roll", closed(sides={"type": "integer", "description": "How many"}))]
CALLS = [("roll", {"sides": 6}), ("roll", {"sides": 20})]
SYSTEM = {"role": "system", "content": "Be brief"}
# The rules of Mistral Small 3.2: ids of nine characters, no text beside calls, and alternating roles.
WITH_IDS = """
{%- macro checked(id) %}{{ id if id | length == 9 else raise_exception('Bad id') }}{% endmacro %}
{{- tools | tojson }}
{%- set turns = namespace(count=0) %}
{%- for message in messages %}
  {%- for call in message.tool_calls -%}
    [TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ checked(call.id) }}[ARGS]
    {{- call.function.arguments | tojson }}
  {%- endfor %}
  {%- if message.role == 'tool' %}[TOOL_RESULTS]{{ checked(message.tool_call_id) }} {{ message.content }}
  {%- elif not message.tool_calls %}
    {{- raise_exception('Roles must alternate') if (message.role == 'user') != (turns.count is even) }}
    {%- set turns.count = turns.count + 1 %}{{ message.content }}|
  {%- endif %}
{%- endfor %}"""


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "glm4_7", "mistral_large_4"])
def test_a_history_that_the_template_shows_is_passed_as_it_is(chats, name):
    under, messages = chats(name), [SYSTEM, *user("Hi"), *exchange(CALLS, "Wait")]
    expected = under.model.tokenizer.pretrained.apply_chat_template(
        messages, TOOLS, chat_template=real_template(name), add_generation_prompt=True, tokenize=False
    )
    assert under.prompt(messages, tools=TOOLS) == expected


def test_a_later_system_message_keeps_its_place_and_so_the_prefix(chats):
    under, earlier = chats("qwen3_5_think"), [SYSTEM, SYSTEM | {"role": "developer"}, *user("Hi")]
    prompt = under.prompt([*earlier, {"role": "assistant", "content": "Yes"}, SYSTEM, *user("So?")])
    assert prompt.startswith(under.prompt(earlier, add_generation_prompt=False))
    assert "system\nBe brief\n\nBe brief<" in prompt
    assert "user\nBe brief\n\nSo?<" in prompt


def test_parallel_calls_are_paired_with_their_results_where_a_turn_has_one_call(chats):
    speaker, first, second = exchange([*CALLS, ("roll", {"sides": 8})])[:3]
    prompt = chats("gptoss").prompt([*user("Hi"), speaker, second, first], tools=TOOLS)
    assert re.findall(r'"sides": (\d+)|Result abcdefgh(\d)', prompt) == [
        *[("20", ""), ("", "1")],
        *[("6", ""), ("", "0")],
        ("8", ""),
    ]


@pytest.mark.parametrize("given", ["call_0123456789", "toolu_01A", "x", None])
def test_any_call_id_is_accepted_where_the_template_wants_nine_characters(chats, given):
    speaker, result = exchange(CALLS[:1])
    speaker["tool_calls"][0]["id"] = result["tool_call_id"] = given
    prompt = chats(WITH_IDS).prompt([*user("Hi"), speaker, result], tools=TOOLS)
    assert re.search(r"\[CALL_ID\](\w{9})\[ARGS\].*\[TOOL_RESULTS\]\1 Result", prompt)


def test_our_own_call_id_goes_back_unchanged(chats):
    (call,) = (
        chats(WITH_IDS).reply(user("Hi"), "[TOOL_CALLS]roll[ARGS]{}<|im_end|>", tools=TOOLS).whole().calls
    )
    speaker, result = exchange(CALLS[:1])
    speaker["tool_calls"][0]["id"] = result["tool_call_id"] = call.id
    assert chats(WITH_IDS).prompt([*user("Hi"), speaker, result], tools=TOOLS).count(call.id) == 2


def test_where_no_repair_helps_the_history_becomes_plain_turns(chats):
    messages = [
        *user("Hi"),
        *exchange(CALLS[:1], "Wait"),
        {"role": "assistant", "content": "Six"},
        *user("So?"),
    ]
    turns = 'Hi|Wait\n[TOOL_CALLS]roll[ARGS]{"sides": 6}|The function returned: Result abcdefgh0|Six|So?|'
    assert chats(WITH_IDS).prompt(messages, tools=TOOLS).endswith(turns)


def test_a_system_message_that_is_shown_only_at_times_leaves_the_calls_in_the_templates_form(chats):
    wrapper = "{% if messages[-1].role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}"
    wrapper += "{% endif %}{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}"
    prompt = chats(wrapper + WITH_IDS).prompt([SYSTEM, *user("Hi"), *exchange(CALLS[:1])], tools=TOOLS)
    assert "Be brief\n\nHi|[TOOL_CALLS]roll[CALL_ID]abcdefgh0" in prompt


def test_the_older_function_call_is_a_call(chats):
    call = {"name": "roll", "arguments": '{"sides": 6}'}
    messages = [*user("Hi"), {"role": "assistant", "function_call": call}, *user("So?")]
    assert FORMATS["hermes"].write(CALLS[:1]) in chats("qwen3").prompt(messages, tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "sides"), [("gptoss", {"enum": [6, 20], "default": 6}), ("qwen3_coder_v2", True)]
)
def test_a_schema_on_which_the_template_raises_is_listed_in_the_text(chats, template, sides):
    prompt = chats(template).prompt(
        [*user("Hi"), *exchange(CALLS)], tools=[tool("roll", closed(sides=sides))]
    )
    assert json.dumps(closed(sides=sides)) in prompt
    assert "The function returned" not in prompt


def test_a_role_of_the_templates_own_is_passed_on_and_another_is_refused(chats):
    messages = [*user("Hi"), {"role": "environment", "content": "Sun"}]
    assert "<|im_start|>environment\nSun" in chats("olmo3_instruct").prompt(messages)
    with pytest.raises(RequestError, match=r"would leave out messages\[1\], of role .environment"):
        chats("qwen3").prompt(messages)
    with pytest.raises(RequestError, match="Unexpected role 'environment'"):
        chats("mistral_medium_3_5").prompt(messages)


def test_a_bare_tool_is_filled_in_only_for_a_template_that_needs_it(chats):
    bare = [{"type": "function", "function": {"name": "now"}}]
    assert "type now = () => any" in chats("gptoss").prompt(user("Hi"), tools=bare)
    assert '{"name": "now"}' in chats("qwen3").prompt(user("Hi"), tools=bare)


@pytest.mark.parametrize(
    ("template", "settings", "listing"),
    [
        ("deepseekv3_v5", {}, 'These functions can be called:\n{"name": "roll"'),
        ("phi4_mini", {"tool_format": "phi4"}, '<|tool|>[{"name": "roll"'),
    ],
)
def test_a_template_that_lists_no_tools_is_given_them_and_an_example(chats, template, settings, listing):
    under = chats(template, **settings)
    tool_format, prompt = under.model.template.traits.tool_format, under.prompt(user("Hi"), tools=TOOLS)
    assert listing in prompt
    assert tool_format.write([("function_name", {"argument": "value"})]) in prompt
    assert calls_of(under.reply(user("Hi"), tool_format.write(CALLS) + "<|im_end|>", tools=TOOLS)) == CALLS


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("[TOOL_CALLS] [{{ call.function | tojson }}]", "mistral"),
        ("functools[{{ call.function | tojson }}]", "phi4"),
        (
            "[{{ call.function.name }}({% for key, value in call.function.arguments.items() %}"
            "{{ key }}={{ value | tojson }},{% endfor %})]",
            "pythonic",
        ),
        ("<|tool|>{{ call.function | tojson }}", None),
        ("<tool_calls><tool_call>{{ call.function | tojson }}</tool_call></tool_calls>", None),
        ("<tool_call>{{ call.function.name }}\n{{ call.function.arguments | tojson }}</tool_call>", None),
    ],
)
def test_the_format_is_what_reads_a_sample_back_not_what_the_template_mentions(chats, call, expected):
    calls = f"{{% for call in message.tool_calls %}}{call}{{% endfor %}}<|im_end|>"
    template = "{{ tools }}{# <tool_call> #}" + CHATML.replace("<|im_end|>", calls)
    assert chats(template).model.template.traits.tool_format is FORMATS.get(expected)


def test_a_template_that_drops_calls_may_still_teach_their_format(chats):
    lesson = '{{ tools }} Write <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'
    under = chats(lesson + CHATML)
    prompt = under.prompt([*user("Hi"), *exchange(CALLS)], tools=TOOLS)
    assert under.model.template.traits.tool_format is FORMATS["hermes"]
    assert f"{FORMATS['hermes'].write(CALLS)}<|im_end|>\n<|im_start|>tool\nResult" in prompt
