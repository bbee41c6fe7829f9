"""Whatever a model writes under the grammar of a format is read back as calls that fit their schemas."""

import datetime
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from harness.tokenizers import CHATML
from sameseed.core.errors import RequestError
from sameseed.frontend.chat.formats import FORMATS
from tests.api.client import user
from tests.support.chats import calls_of, tool
from tests.support.models import END, closed
from tests.support.replies import sample


class Node(pydantic.BaseModel, extra="forbid"):
    Weight: Annotated[int, pydantic.Field(ge=1, le=9)]
    children: Annotated[list["Node"], pydantic.Field(max_length=1)] = []


class Order(pydantic.BaseModel, extra="forbid"):
    size: Literal["S", "S M", 1]
    code: Annotated[str, pydantic.Field(pattern=r"^[a/]\d$")]
    note: Annotated[str, pydantic.Field(min_length=1, max_length=3)] | None = None
    paid: bool = False
    tree: Node
    pair: Annotated[list[Literal[True, None]], pydantic.Field(min_length=2, max_length=2)]
    day: datetime.date | None = None
    key: uuid.UUID | None = pydantic.Field(None, alias="a: key")


SCHEMAS = {"order": Order.model_json_schema(), "order.all": closed()}
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]


def sampled(under, rng, **fields):
    plan = under.plan(user("Hi"), **fields)
    return under.read(plan, *sample(rng, plan.requests[0], under.vocabulary, [END]), chunk=7)


@pytest.mark.parametrize("name", FORMATS)
def test_forced_calls_fit_their_schemas(chats, name):
    under, rng = chats(CHATML, tool_format=name), random.Random(name)
    for tool_choice in ["required", *[{"function": {"name": "order"}}] * 3]:
        choice = sampled(under, rng, tools=TOOLS, tool_choice=tool_choice)
        assert (choice.whole().text, choice.finish_reason) == ("", "tool_calls")
        for function, arguments in calls_of(choice):
            jsonschema.validate(arguments, SCHEMAS[function], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", FORMATS)
def test_under_auto_a_reply_is_text_or_calls_and_only_strict_ones_are_held_to_a_schema(chats, name):
    under, tool_format = chats(CHATML, tool_format=name), FORMATS[name]
    tools, free = [*TOOLS, tool("free", closed())], ("free", {"any": [1, "a"], "text": "b"})
    said = "Wait" * bool(tool_format.marker)
    for calls in ([free], [("order.all", {}), free][: 1 + tool_format.parallel]):
        choice = under.reply(user("Hi"), f"{said}{tool_format.write(calls)}<|im_end|>", tools=tools)
        assert (choice.whole().text, calls_of(choice)) == (said, calls)
    assert (
        under.reply(user("Hi"), f"{tool_format.answer_header}a < b<|im_end|>", tools=tools).finish_reason
        == "stop"
    )
    with pytest.raises(AssertionError, match="cannot go on"):
        under.reply(user("Hi"), tool_format.write([("order.all", {"a": 1})]) + "<|im_end|>", tools=tools)


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (closed(a={"type": "string", "format": "ipv4"}), "format"),
        (closed(a={"type": "string", "allOf": [{"minLength": 1}, {"maxLength": 2}]}), "allOf"),
        (closed(a={"type": "integer"}) | {"minProperties": 1}, "minProperties"),
    ],
)
def test_what_a_format_cannot_enforce_is_named_or_if_strict_refused(chats, name, schema, keyword):
    under = chats(CHATML, tool_format=name)
    assert under.plan(user("Hi"), tools=[tool("f", schema)], tool_choice="required").unenforced_keywords == [
        keyword
    ]
    with pytest.raises(RequestError, match=f"cannot enforce a strict {keyword}"):
        under.plan(user("Hi"), tools=[tool("f", schema, strict=True)])


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4", "pythonic", "harmony"])
def test_as_many_tools_as_an_agent_has_fit_in_one_grammar(chats, name):
    def schema(index):
        return closed(**{f"n{index}": {"type": "integer", "maximum": index}, "text": {"type": "string"}})

    under, call = chats(CHATML, tool_format=name), ("f299", {"n299": 299, "text": "a"})
    tools = [tool(f"f{index}", schema(index)) for index in range(300)]
    written = FORMATS[name].write([call]) + "<|im_end|>"
    assert calls_of(under.reply(user("Hi"), written, tools=tools, tool_choice="required")) == [call]


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4", "pythonic"])
def test_a_schema_that_multiplies_or_makes_no_sense_is_refused(chats, name):
    chain = {str(index): closed(a={"$ref": f"#/$defs/{index + 1}"}) for index in range(900)}
    wide = closed(**{key: {"$ref": f"#/$defs/{key}"} for key in chain}) | {"$defs": chain}
    for schema in (
        wide,
        closed(a={"type": "colour"}),
        closed(a=False),
        closed(a={"type": "string", "pattern": "("}),
    ):
        with pytest.raises(RequestError, match=r"^tools cannot be used"):
            chats(CHATML, tool_format=name).plan(user("Hi"), tools=[tool("f", schema, strict=True)])
