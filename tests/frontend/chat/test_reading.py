"""Calls are read from text in the same way, however it is split and wherever it is cut."""

import json
from typing import get_args

import pytest

from sameseed.core.settings.settings import ToolFormatName
from sameseed.core.tokens.scanner import END, LENGTH
from sameseed.frontend.chat import finder
from sameseed.frontend.chat.calls import CallReader
from sameseed.frontend.chat.formats import FORMATS
from sameseed.frontend.chat.formats.schema import Schema
from sameseed.frontend.chat.formats.source import Source
from tests.support.models import SCHEMAS
from tests.support.replies import request

ROLL = '{"name": "roll", "arguments": {"sides": 6}}'
TRICKY = r'{"city": "\"}}</tool_call>"}'
QUOTED = r'{"city": "<tool_call>{\"name\": \"roll\"}</tool_call><tool_call> \\"}'
SIX = ("roll", '{"sides": 6}')
TEXTS = [
    ("hermes", "a < b <tool_ca", None, []),
    (
        "hermes",
        f"Sure.\n<tool_call>\n{ROLL}\n</tool_call>\n<tool_call>{ROLL}</tool_call>",
        "Sure.",
        [SIX, SIX],
    ),
    (
        "hermes",
        f'<tool_call>{{"name": "weather", "arguments": {TRICKY}}}</tool_call>\nDone',
        "Done",
        [("weather", TRICKY)],
    ),
    ("hermes", f'<tool_call>{ROLL}</tool_call> A 5" die.', 'A 5" die.', [SIX]),
    ("hermes", f"<tool_call>{ROLL}</tool_call> <tool_call>{ROLL}</tool_call>Done", "Done", [SIX, SIX]),
    (
        "hermes",
        f'<tool_call>{{"name": "weather", "arguments": {QUOTED}}}</tool_call> Done',
        "Done",
        [("weather", QUOTED)],
    ),
    ("hermes", f"<tool_call>\n{ROLL}", "", [SIX]),
    ("hermes", '<tool_call>{"name": "roll"}</tool_call>', "", [("roll", "{}")]),
    ("hermes", '<tool_call>{"name": "roll", "arguments": "{}"}</tool_call>', "", [("roll", "{}")]),
    ("hermes", '<tool_call>{"name": "roll", "arguments": null}</tool_call>', "", [("roll", "{}")]),
    ("hermes", '<tool_call>{"name": "roll", "arguments": "six"}</tool_call>', None, []),
    ("hermes", '<tool_call>{"name": "roll", "arguments": [6]}</tool_call>', None, []),
    ("hermes", '<tool_call>\n{"name": "roll", "argu', None, []),
    ("hermes", '<tool_call>{"name": "fly"}</tool_call> <tool_call>', None, []),
    (
        "hermes",
        f'<tool_call>{{"name": "roll\n</tool_call> <tool_call>{ROLL}',
        '<tool_call>{"name": "roll\n</tool_call>',
        [SIX],
    ),
    ("llama3", ' <|python_tag|>{"name": "roll", "parameters": {"sides": 6}}', "", [SIX]),
    ("llama3", '{"type": "function", "name": "roll", "parameters": {"sides": 6}}\n', "", [SIX]),
    ("llama3", '{"name": "roll"}', None, []),
    ("llama3", f"Like this: {ROLL}", None, []),
    ("mistral", f"Sure. [TOOL_CALLS] [{ROLL}, {ROLL}]", "Sure.", [SIX, SIX]),
    ("mistral", "[TOOL_CALLS] []", None, []),
    ("llama3", f"{ROLL} I rolled it.", "I rolled it.", [SIX]),
    ("llama3", f"{ROLL}; {ROLL}", "", [SIX, SIX]),
    ("llama3", '{"name": "Bob", "parameters": {}}', None, []),
    ("mistral_args", 'Hm[TOOL_CALLS]roll[CALL_ID]a1b2c3d4e[ARGS]{"sides": 6}', "Hm", [SIX]),
    (
        "phi4",
        f"import functools; functools[0] functools[{ROLL}]",
        "import functools; functools[0]",
        [SIX],
    ),
    (
        "harmony",
        '<|channel|>commentary to=functions.roll <|constrain|>json<|message|>{"sides": 6}',
        "",
        [SIX],
    ),
    ("harmony", " to be or not", None, []),
    ("pythonic", "[1] says so", None, []),
    ("pythonic", "[roll(6)]", None, []),
    ("pythonic", "[roll(sides='6',), weather(city=75001)]", "", [SIX, ("weather", '{"city": "75001"}')]),
    (
        "pythonic",
        r"""[roll(a='it\'s "\x41\u00e9\d\U0001f600', b=[None, {'c': -1.50e3}])]""",
        "",
        [("roll", r"""{"a": "it's \"Aé\\d😀", "b": [null, {"c": -1.50e3}]}""")],
    ),
    ("pythonic", r"[roll(a='\ud800')]", None, []),
    ("pythonic", f"[roll(a={'[' * 70}{']' * 70})]", None, []),
    (
        "gemma4",
        '<|tool_call>call:roll{-a:<|"|>}<tool_call|>\\n"<|"|>, <|"|>b<|"|>:{c:None}}<tool_call|>',
        "",
        [("roll", r'{"-a": "}<tool_call|>\\n\"", "b": {"c": null}}')],
    ),
    (
        "glm47",
        "<tool_call>roll</tool_call> <tool_call>rolled</tool_call>",
        "<tool_call>rolled</tool_call>",
        [("roll", "{}")],
    ),
    (
        "qwen_xml",
        "<tool_call><function=weather><parameter=city>\n</parameter>, </tool_call>\n</parameter></function>",
        "",
        [("weather", '{"city": "</parameter>, </tool_call>"}')],
    ),
    ("qwen_xml", "<tool_call>\n<function=roll>\n<parameter=sides>\n6", None, []),
]


@pytest.fixture
def readings(monkeypatch):
    """Grows each time that a call is read from its start."""
    made = []
    monkeypatch.setattr(finder, "Source", lambda *given, **named: made.append(1) or Source(*given, **named))
    return made


def reader_of(name, schemas=SCHEMAS):
    return CallReader(FORMATS[name], {key: Schema.of_arguments(schemas[key]) for key in schemas}, request())


def read(reader, chunks, finish=END):
    pushed = [reader.push(chunk, "", False, None) for chunk in chunks] + [reader.push("", "", False, finish)]
    return "".join(each.text for each in pushed), [call for each in pushed for call in each.calls]


def assert_any_split_or_cut_reads_the_same(name, text, schemas=SCHEMAS):
    whole = read(reader_of(name, schemas), [text])
    assert read(reader_of(name, schemas), text) == whole
    for cut in range(len(text)):
        assert read(reader_of(name, schemas), [text[:cut], text[cut:]]) == whole
        head = read(reader := reader_of(name, schemas), [text[:cut]], LENGTH)
        rest = read(reader, [text[cut:]])
        assert head[1] + rest[1] == whole[1]
        assert (head[0] + rest[0]).split() == whole[0].split()  # the whitespace before a cut is never held
    return whole


@pytest.mark.parametrize(("name", "text", "content", "calls"), TEXTS, ids=range(len(TEXTS)))
def test_calls_and_what_only_looks_like_them(name, text, content, calls):
    found, made = assert_any_split_or_cut_reads_the_same(name, text)
    assert found == (text if content is None else content)
    assert [(call.name, call.arguments) for call in made] == calls


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_reads_what_it_writes(name):
    calls = [("weather", {"city": "\n 6 ", "metric": False, "x": {"y": [None, 'é\\"']}}), ("roll", {})]
    content, made = assert_any_split_or_cut_reads_the_same(name, FORMATS[name].write(calls))
    assert (content, [(call.name, json.loads(call.arguments)) for call in made]) == ("", calls)


def test_the_setting_names_every_format():
    assert list(get_args(ToolFormatName)) == ["auto", *FORMATS]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n    indented\n", '"\\n    indented\\n"'),
        ({"type": "string"}, '{"a": 1}', r'"{\"a\": 1}"'),
        ({"type": "integer"}, " 5", "5"),
        ({"type": "integer"}, "five", '"five"'),
        ({"type": "number"}, "9007199254740993", "9007199254740993"),
        ({"type": ["string", "integer"]}, "007", '"007"'),
        ({"type": ["string", "integer"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "1.5", '"1.5"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", '"true"'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": "array"}, "['a', False]", '["a", false]'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"enum": [1, 2]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/a~1b"}]}, "1", '"1"'),
        ({"$ref": "#/properties/key"}, "1", "1"),
        ({}, '"quoted"', r'"\"quoted\""'),
        ({"type": {}, "enum": 5, "anyOf": 1, "$ref": []}, "[1]", "[1]"),
    ],
)
def test_an_argument_without_quotes_gets_the_type_of_its_schema(schema, text, value):
    schemas = {"act": {"properties": {"key": schema}, "$defs": {"a/b": {"type": "string"}}}}
    for name in ("qwen_xml", "glm45"):
        (call,) = read(reader_of(name, schemas), [FORMATS[name].write([("act", {"key": text})])])[1]
        assert call.arguments == f'{{"key": {value}}}'


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_call_is_not_read_again_for_each_token(name, readings):
    for piece, most in [("<b>", 20), (f"<{FORMATS[name].last_tag}>", 80)]:
        text = FORMATS[name].write([("weather", {"city": piece * 500})])
        readings.clear()
        (call,) = read(reader_of(name), [text[start : start + 8] for start in range(0, len(text), 8)])[1]
        assert json.loads(call.arguments) == {"city": piece * 500}
        assert len(readings) < most


@pytest.mark.parametrize(
    ("name", "text"),
    [("qwen_xml", "<tool_call><function=roll><parameter=a>" * 500), ("mistral", "[TOOL_CALLS][" * 500 + "<")],
    ids=["unfinished", "malformed"],
)
def test_a_broken_call_is_not_read_again_from_each_marker_in_it(name, text, readings):
    assert read(reader_of(name), [text]) == (text, [])
    assert len(readings) <= 2
