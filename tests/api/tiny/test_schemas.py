"""A schema that is not strict is served, and the response names what is not enforced.

`zod_schemas.jsonl` holds the output of zod 4.6 and, for zod 3's types, of zod-to-json-schema 3.25.
"""

import json
import re
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.api.client import CHAT, COMPLETIONS, user
from tests.support.models import END, closed

HEADER = "x-sameseed-unenforced-keywords"
BRIEF = {"logit_bias": {END: 100}, "seed": 1, "reasoning_max_tokens": 0}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    toys: set[bool]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


PYDANTIC = {
    "plain": (tuple[datetime, timedelta, Decimal, pydantic.AnyUrl, Counter[str]], None),
    "set": (set[int], "uniqueItems"),
    "keys": (dict[Literal["a", "b"], int], "propertyNames"),
    "formats": (tuple[Path, pydantic.UUID4, pydantic.SecretStr, bytes, IPv4Network], "format"),
    "lookahead": (Annotated[str, pydantic.Field(pattern=re.compile("^(?!a)"))], "pattern"),
    "tagged union": (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], "uniqueItems"),
}
BY_HAND = {
    "draft 4's id": ({"$schema": "http://json-schema.org/draft-04/schema#", "id": "My record"}, None),
    "a keyword as a name": (closed(uniqueItems={"const": {"not": 1}}, id={"format": "x"}), "format"),
    "conditions": ({"if": {"type": "null"}, "then": False, "not": {"const": 1}}, "if, not, then"),
    "optional keys": ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, "minProperties"),
    "overlapping keys": (
        {"patternProperties": {"a": {}, "ab": {}}, "additionalProperties": False},
        "additionalProperties, patternProperties",
    ),
}
ZOD = map(json.loads, Path(__file__).with_name("zod_schemas.jsonl").read_text().splitlines())
SCHEMAS = {
    **{
        f"pydantic {name}": (pydantic.create_model("Value", value=kind).model_json_schema(), unenforced)
        for name, (kind, unenforced) in PYDANTIC.items()
    },
    **{each["name"]: (each["schema"], each["unenforced"]) for each in ZOD},
    **BY_HAND,
}
TAGS = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 3, "maxItems": 3}
CODE = {"type": "string", "pattern": "^[0-9]{2}$"}
ENFORCEABLE = closed(tags=TAGS, code=CODE, day={"type": "string", "format": "date"}, flag={"type": "null"})
DEMANDING = ENFORCEABLE | {
    "properties": ENFORCEABLE["properties"]
    | {
        "tags": TAGS | {"uniqueItems": True},
        "code": CODE | {"format": "code"},
        "flag": {"anyOf": [{"not": {}}, {"type": "null"}]},
    }
}


def formatted(schema, **extra):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema} | extra}}


def tool(name, schema, **extra):
    return {"type": "function", "function": {"name": name, "parameters": schema} | extra}


@pytest.mark.parametrize(("schema", "unenforced"), SCHEMAS.values(), ids=SCHEMAS)
def test_what_libraries_write_is_served_unless_it_is_strict(client, schema, unenforced):
    body = {"prompt": "Hi", "max_tokens": 1}
    response = client.request(COMPLETIONS, body | formatted(schema))
    assert (response.status, response.headers[HEADER]) == (200, unenforced), response.text
    if unenforced:
        assert (
            client.refusal(COMPLETIONS, body | formatted(schema, strict=True))["param"] == "response_format"
        )


@pytest.mark.parametrize(
    "fields",
    [
        formatted(DEMANDING, strict=False),
        {"structured_outputs": {"json": json.dumps(DEMANDING)}},
        {"tools": [tool("tag", DEMANDING)], "tool_choice": "required", "parallel_tool_calls": False},
    ],
    ids=["format", "as a string", "tool"],
)
def test_the_rest_of_the_schema_is_enforced(either, fields):
    for choice in either.chat(**fields, **BRIEF, n=4, temperature=1).choices:
        value = json.loads(choice.calls[0][2] if choice.calls else choice.text)
        jsonschema.validate(value, ENFORCEABLE, format_checker=jsonschema.FormatChecker())
    body = {"messages": user("Hi"), "max_tokens": 1, "stream": either.stream}
    assert either.request(CHAT, body | fields).headers[HEADER] == "format, uniqueItems"


def test_a_strict_format_is_refused_on_the_responses_route_too(client):
    wanted = {"type": "json_schema", "name": "tags", "schema": DEMANDING}
    body = {"input": "Hi", "max_output_tokens": 1, "text": {"format": wanted}}
    assert client.request("/v1/responses", body).headers[HEADER] == "format, uniqueItems"
    wanted["strict"] = True
    assert client.refusal("/v1/responses", body)["param"] == "text.format"


def test_a_strict_tool_is_refused_beside_one_that_is_not(client):
    body = {"messages": user("Hi"), "max_tokens": 1, "tool_choice": "required"}
    loose = tool("loose", closed(name={"type": "string", "format": "name"}))
    error = client.refusal(CHAT, body | {"tools": [loose, tool("tag", DEMANDING, strict=True)]})
    assert (error["param"], "uniqueItems" in error["message"]) == ("tools", True)
    served = client.request(CHAT, body | {"tools": [loose, tool("tag", ENFORCEABLE, strict=True)]})
    assert (served.status, served.headers[HEADER]) == (200, "format")


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/$defs/gone"}, "gone"),
        ({"type": "colour"}, "colour"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ('{"items": ' * 600 + "{}" + "}" * 600, "recursion"),
    ],
    ids=["reference", "type", "unsatisfiable", "deep"],
)
def test_a_schema_that_is_wrong_is_still_refused(client, schema, reason):
    wrong = schema if isinstance(schema, str) else closed(a=schema, b={"uniqueItems": True})
    error = client.refusal(COMPLETIONS, {"prompt": "Hi", "structured_outputs": {"json": wrong}})
    assert (error["param"], reason in error["message"]) == ("structured_outputs", True), error


def test_llm_warns_of_what_is_not_enforced(llm):
    with pytest.warns(UserWarning, match="not enforced: format, uniqueItems$"):
        llm.generate("Hi", max_tokens=1, **formatted(DEMANDING))
