import csv
import gzip
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sameseed.core.errors import SetupError
from sameseed.frontend.batch.options import InputOptions
from sameseed.frontend.batch.tables import csv_rows
from sameseed.frontend.batch.tables.csv_table import CsvTable

TEXTS = ["Hello, café; 第五项", "two\nlines", 'say "hi"\tto {id}']
ROWS = [["id", "text"], *map(list, zip(["007", "1e3", "NA"], TEXTS, strict=True))]


def saved(rows=ROWS, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


CLEAN = saved()
FORMS = {
    "clean": CLEAN,
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "a bom before a quote": "\ufeff" + saved(quoting=csv.QUOTE_ALL),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip("\n"),
    "empty rows": "\n" + saved(lineterminator="\n\n , \n") + ",,\n\x1a",
    "an empty row after each": saved(lineterminator="\r\r\n"),
    "a title": "Tickets\n" + CLEAN,
    "a padded title": "Tickets;\n;\n" + saved(delimiter=";"),
    "a title that is a column's name": "Text,\n,\n" + CLEAN,
    "a title with commas": "Tickets, March, 2024\n" + CLEAN,
    "export details": "Exported by,Support\nOn,Monday\n\n" + CLEAN,
    "a line for excel": "sep=;\n" + saved(delimiter=";"),
    "other names": saved([[" ID", "Text\xa0"], *ROWS[1:]]),
    "spaces after separators": saved(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "spaces before separators": saved([ROWS[0]]) + '"007" ,"Hello, café; 第五项" \n' + saved(ROWS[2:]),
    "empty columns": saved([[*row, "", ""] for row in ROWS]),
    "another order": saved([row[::-1] for row in ROWS]),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_replies(columns_from, form):
    found = columns_from(FORMS[form], "in.CSV", template="{id}: {text}")
    assert found["reply"] == [f"{name}: {text}" for name, text in ROWS[1:]]


@pytest.mark.parametrize(
    ("contents", "reason", "flags"),
    [
        ("id,text\n1,café\n".encode("cp1252"), "line 2 is not UTF-8.* --encoding", {"encoding": "cp1252"}),
        ("id\ttext\n1\tcafé".encode("utf-16"), "line 1 is not UTF-8.* --encoding", {"encoding": "utf-16"}),
        (
            "id,text\n1,café".encode("utf-16-le"),
            "line 1 is not UTF-8.* --encoding",
            {"encoding": "utf-16-le"},
        ),
        ("id|text\n1|café\n", r"columns are 'id\|text'.* --separator", {"separator": "|"}),
        ("text,a\ttext\n1,2\tcafé\n", "several ways. Give --separator ',' or tab", {"separator": "tab"}),
        ('id\ttext\n"1\tcafé\n', "line 2 is not closed.* give --no-quotes", {"no_quotes": True}),
        ("Tickets, March\nid,text\n1,café\n", "give --header-line 2", {"header_line": 2}),
        ('"Tickets\n' * 60 + "id,text\n1,café\n", "row in line 1 is not closed", {"header_line": 61}),
    ],
)
def test_a_file_that_is_unclear_is_refused_until_a_flag_settles_it(columns_from, contents, reason, flags):
    with pytest.raises(SetupError, match=reason):
        columns_from(contents)
    assert [path.name for path in Path().iterdir()] == ["in.csv"]
    assert columns_from(contents, **flags)["reply"] == ["café"]


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        ("\n\n", "it is empty"),
        ("id,text\n", "holds no requests"),
        ("id,body,kind\n1,Hello,text\n2,Bye,mail\n", "no column 'text'.* columns are 'id', 'body', 'kind'"),
        ("id,kind\n\n1,mail\n\n2,text\n\n3,mail\n", "no column 'text'.* columns are 'id', 'kind'"),
        ('id,body\n1,"Title\nText\nHello"\n2,Bye\n', "no column 'text'.* columns are 'id', 'body'"),
        ("Tickets\nid;texts\n1;a\n", r"Did you mean texts\? Its columns are 'id', 'texts'\. .* line 2"),
        ("Text,TEXT\na,b\n", "columns 1 and 2 are both 'text'"),
        ('id,text\n1,"open\n2,b\n3,"c"\n', "row in line 2 is not closed"),
        ('id,text\n1,a\n2,"cut', "row in line 3 is not closed"),
        ('id,text\n1,"open\n' + "2,b\n" * 300, "row in line 2 has over 1,000 characters"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(columns_from, monkeypatch, contents, reason):
    monkeypatch.setattr(csv_rows, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(SetupError, match=reason):
        columns_from(contents)


def test_a_ragged_or_empty_row_fails_alone_with_its_line_and_loses_no_cell(columns_from):
    found = columns_from('id,text\n1,"a\nb"\n\n2,Hello, world\n3\n4, \n5,good\n6,a,\n')
    assert found["id"] == list("123456")
    assert found["text"] == ["a\nb", "Hello", None, " ", "good", "a"]
    assert found["reply"] == ["a\nb", None, None, None, "good", None]
    assert found["error"] == [
        None,
        'Line 5: The row has 3 cells, but the header has 2. Left over: " world".',
        "Line 6: The row has 1 cell, but the header has 2.",
        "Line 7: The row has nothing in 'text'.",
        None,
        'Line 9: The row has 3 cells, but the header has 2. Left over: "".',
    ]


def test_a_file_of_one_column_is_not_split(columns_from):
    assert columns_from('Tickets\ntext\nHello, world\n"a; ""b"""\n')["reply"] == ["Hello, world", 'a; "b"']


def test_quotes_that_do_not_enclose_a_cell_are_text(columns_from):
    found = columns_from('text\tstars\n"Great" film\t5\nA 5" disk\t1\n', "in.tsv")
    assert (found["reply"], found["stars"]) == (['"Great" film', 'A 5" disk'], ["5", "1"])


def test_a_stray_quote_leaves_the_other_cells_of_its_row_as_they_are(columns_from):
    found = columns_from('id,text,note,last\n"1","Great" film,"a, ""b""",\n')
    assert [found[name] for name in ("id", "text", "note", "last")] == [
        ["1"],
        ['"Great" film'],
        ['a, "b"'],
        [""],
    ]


def test_without_quoting_every_line_is_a_row(columns_from):
    found = columns_from('id\ttext\n1\t"Hello\n2\t"Bye"\n3\t5"\n', "in.tsv", no_quotes=True)
    assert found["reply"] == ['"Hello', '"Bye"', '5"']


def test_a_stray_space_in_the_header_takes_none_from_the_cells(columns_from):
    assert columns_from("id, text\n1,  indented\n2,plain\n")["reply"] == ["  indented", "plain"]


def test_the_exact_name_wins_and_a_long_cell_is_read(columns_from):
    assert columns_from(f"Text,text\na,{'b' * 200_000}\n")["reply"] == ["b" * 200_000]


def test_skipped_lines_are_reported(columns_from, capsys):
    columns_from(FORMS["a padded title"])
    assert "The header is in line 3" in capsys.readouterr().out


CELLS = st.text('a,;\t"\n\r \0é', max_size=5).map("{}x".format)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_csv_writes_is_read_back(rows, separator):
    file = io.BytesIO(saved([("id", "text"), *rows], delimiter=separator, lineterminator="\r\n").encode())
    (batch,) = CsvTable(file, ["text"], InputOptions()).batches()
    assert [tuple(row.values()) for row in batch.to_pylist()] == rows
