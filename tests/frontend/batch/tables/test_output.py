import codecs
import random
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from sameseed.frontend.batch.tables import parquet_table, table, writers
from tests.support.batches import Echo, jsonl
from tests.support.models import closed

ADDED = ["reply", "finish_reason", "seed", "prompt_tokens", "completion_tokens", "error"]


def as_text(path, **how):
    if path.endswith(".parquet"):
        return pd.read_parquet(path)
    return pd.read_csv(path, dtype=str, keep_default_na=False, **how)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("source", ["in.csv", "in.parquet", "in.jsonl"])
def test_pandas_reads_back_the_inputs_rows_in_order_with_their_replies(job, monkeypatch, source, output):
    def shuffled(lines, tally, *_):
        lines = list(lines)
        random.Random(0).shuffle(lines)
        Echo()(iter(lines), tally)

    for module in (table, parquet_table):
        monkeypatch.setattr(module, "BATCH_ROWS", 3)
    monkeypatch.setattr(writers, "ROW_GROUP_BYTES", 500)
    notes = ["007", " é😀 ", 'a "b", c;', "a\r\nb\rc", "-1.5", "NA", ""]
    frame = pd.DataFrame({"My Note ": notes * 3, "text": [f"row {number}" for number in range(21)]})
    frame.to_csv("in.csv", index=False)
    frame.to_parquet("in.parquet", row_group_size=8)
    frame.to_json("in.jsonl", orient="records", lines=True)
    job(source, output, shuffled)
    found = as_text(output)
    assert list(found.columns) == [*frame.columns, *ADDED]
    pd.testing.assert_frame_equal(found[frame.columns], frame)
    assert list(found["reply"]) == list(frame["text"])
    assert list(map(str, found.loc[0, ADDED[1:5]])) == ["stop", "7", "1", "2"]


def test_no_cell_of_a_csv_can_become_a_formula(job):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\n=1", "＝1", "-e5", "- a list"]
    harmless = ["-5", "+1.5", "-1,234.5", "-1e-3", "-5%", "-", "a=b", "a;=1"]
    Path("in.jsonl").write_text(jsonl({"text": text, "=name": -1} for text in formulas + harmless))
    tally = job("in.jsonl", "out.csv")
    assert f"A ' is put before {2 * len(formulas) + 1} of the cells" in tally.summary()
    found = as_text("out.csv")
    assert list(found["text"]) == list(found["reply"]) == [f"'{each}" for each in formulas] + harmless
    assert set(found["'=name"]) == {"-1"}
    assert Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert b'"a;=1"' in Path("out.csv").read_bytes()
    job("in.jsonl", "out.parquet")
    assert list(as_text("out.parquet")["reply"]) == formulas + harmless


@pytest.mark.parametrize(
    ("read", "output", "written"), [(";", "out.csv", ";"), ("\t", "out.csv", ","), (";", "OUT.TSV", "\t")]
)
def test_the_separator_is_the_one_that_the_users_spreadsheet_expects(job, read, output, written):
    Path("in.csv").write_text(f"price{read}text\n1,5{read}a\n")
    job("in.csv", output)
    assert list(as_text(output, sep=written).loc[0, ["price", "reply"]]) == ["1,5", "a"]


def test_no_name_is_overwritten(job):
    Path("in.csv").write_text('text,Reply,reply_2,x,x,x_2\n"{""text"": 1, ""error"": 2}",a,b,c,d,e\n')
    tally = job("in.csv", "out.parquet", defaults={"response_format": {"type": "json_object"}})
    (row,) = pq.read_table("out.parquet").to_pylist()
    assert [row[name] for name in ("Reply", "reply_2", "x", "x_3", "x_2", "reply_3")] == [
        *"abcde",
        row["text"],
    ]
    assert "The name 'x' is taken, so that column is 'x_3'." in tally.summary()
    assert (row["text_2"], row["error"], row["error_2"]) == (1, None, 2)
    assert "The name 'reply' is taken, so that column is 'reply_3'." in tally.summary()


SCHEMA = closed(
    label={"enum": ["a"]}, score={"type": "number"}, tags={"type": "array"}, sure={"type": "boolean"}
)


@pytest.mark.parametrize(
    "defaults",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}},
    ],
)
def test_the_fields_of_a_json_reply_become_columns(job, defaults):
    replies = ['{"score": 1, "label": "a", "tags": ["x"]}', '{"label": "a", "sco']
    Path("in.jsonl").write_text(jsonl({"text": reply} for reply in replies))
    tally = job("in.jsonl", "out.parquet", defaults=defaults)
    found = pq.read_table("out.parquet").drop_columns(["text", *ADDED])
    assert list(found.to_pydict().values()) == [["a", None], [1, None], [["x"], None], [None, None]]
    assert [(field.name, str(field.type)) for field in found.schema][1::2] == [
        ("score", "double"),
        ("sure", "bool"),
    ]
    assert "1 of the JSON replies are cut short" in tally.summary()


def test_the_fields_are_in_the_order_of_the_rows_whichever_finishes_first(json_columns_from):
    def backwards(lines, tally, *_):
        Echo()(reversed(list(lines)), tally)

    rows = jsonl({"text": reply} for reply in ['{"b": 1, "a": 2}', '{"c": 3, "a": 4}'])
    found = json_columns_from(rows, echo=backwards, defaults={"response_format": {"type": "json_object"}})
    assert list(found.items())[-3:] == [("b", [1, None]), ("a", [2, 4]), ("c", [None, 3])]


def test_without_a_json_format_a_reply_stays_one_column(json_columns_from):
    assert list(json_columns_from(jsonl([{"text": '{"a": 1}'}]))) == ["text", *ADDED]


def test_a_model_that_invents_keys_adds_only_so_many_columns(json_columns_from):
    rows = jsonl({"text": f'{{"key {number}": 1}}'} for number in range(300))
    found = json_columns_from(rows, defaults={"structured_outputs": {"json_object": True}})
    assert len(found) == 1 + len(ADDED) + 256
