from pathlib import Path

import pandas as pd
import pytest

from sameseed.core.errors import SetupError
from tests.support.batches import results, run

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def chat(**contents):
    return {"messages": [{"role": role, "content": content} for role, content in contents.items()]}


@pytest.fixture
def request_for(job):
    def request_for(row, name="in.csv", **flags):
        frame = pd.DataFrame([row])
        frame.to_csv(name, index=False) if name.endswith(".csv") else frame.to_parquet(name)
        job(name, "out.jsonl", **{"template": None} | flags)
        (result,) = results("out.jsonl").values()
        return result["error"] or (result["response"]["body"]["url"], result["response"]["body"]["request"])

    return request_for


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"a": "x", "seed": 1}, {"template": "Say {a}"}, (CHAT, chat(user="Say x"))),
        (
            {"a": "x", "b": "y"},
            {"template": "{a}", "system": "In {b}"},
            (CHAT, chat(system="In y", user="x")),
        ),
        ({"a": " x "}, {"prompt_template": "Q:{a}\nA:"}, (COMPLETIONS, {"prompt": "Q: x \nA:"})),
        ({"a": "{b} {{", "b": "y"}, {"template": "{{{a}}} {b}"}, (CHAT, chat(user="{{b} {{} y"))),
        ({"a.b": "x", "0": "y", "c: d": "z"}, {"template": "{a.b}{0}{ C: D }"}, (CHAT, chat(user="xyz"))),
        ({"a": "x"}, {"template": "{a}" + "y" * 5000}, (CHAT, chat(user="x" + "y" * 5000))),
        ({"Prompt": "x", "seed": 1}, {}, (COMPLETIONS, {"prompt": "x"})),
        ({"prompt": "x"}, {"system": "/no_think"}, (CHAT, chat(system="/no_think", user="x"))),
        (
            {"messages": '[{"role": "user", "content": "x"}]'},
            {"system": "y"},
            (CHAT, chat(system="y", user="x")),
        ),
        (chat(user="x"), {"name": "in.parquet"}, (CHAT, chat(user="x"))),
        ({"prompt": chat(user="x")["messages"]}, {"name": "in.parquet"}, (CHAT, chat(user="x"))),
        ({"prompt": [1, 2]}, {"name": "in.parquet"}, (COMPLETIONS, {"prompt": [1, 2]})),
    ],
)
def test_a_row_becomes_a_request(request_for, row, flags, expected):
    assert request_for(row, **flags) == expected


def test_messages_that_are_plain_text_fail_with_the_remedy(request_for):
    assert "For plain text, give --template" in request_for({"messages": "Hello"})["message"]


def test_a_template_file_is_read_as_an_editor_saves_it(request_for):
    Path("my template").write_bytes("\ufeffÉtiquette:\r\n{a}\r\n".encode())
    assert request_for({"a": "x"}, template="my template") == (CHAT, chat(user="Étiquette:\nx"))


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{text.__class__}", "no column 'text.__class__'"),
        ("{text[0]}", r"no column 'text\[0\]'"),
        ("{text!r:>9}", "no column 'text!r:>9'"),
        ('{text} as {"label": 1}', "Its columns are 'id', 'text'. For a brace that is only text"),
        ("{text} }", "lone } at character 8"),
        ("{{text}}", "names no column"),
        ("missing.txt", "file 'missing.txt' cannot be read"),
        ("prompts/label.j2", "file 'prompts/label.j2' cannot be read"),
        ("{text} or {}", "{} without a name at character 12"),
        ("caf\udce9 {text}", "is not UTF-8"),
        (None, "no column prompt or messages. Its columns are 'id', 'text'"),
    ],
)
def test_a_wrong_template_stops_the_job_before_the_model_is_looked_for(template, reason):
    Path("in.csv").write_text("id,text\n1,a\n")
    with pytest.raises(SetupError, match=reason):
        run(Path("no model").absolute(), "in.csv", "out.csv", flags={"template": template})


def test_ids_come_from_their_column(job):
    Path("in.csv").write_text("id,text\n007,a\n7,b\n")
    job("in.csv", "out.jsonl", id_column="id")
    found = {name: each["response"]["body"]["request"] for name, each in results("out.jsonl").items()}
    assert found == {"007": chat(user="a"), "7": chat(user="b")}
