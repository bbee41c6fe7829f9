import pytest

from sameseed.core.errors import SetupError
from tests.support.batches import Echo, jsonl

KEPT = {
    "integers": [2**62 + 1, None],
    "unsigned": [2**64 - 1, 0],
    "numbers": [1, 0.5],
    "flags": [True, False],
    "lists": [[], [{"role": "user", "scores": [1]}]],
    "nothing": [None, None],
}
AS_TEXT = {
    "mixed": (["007", 7], ["007", "7"]),
    "flag or number": ([True, 1], ["true", "1"]),
    "too exact for a float": ([2**62 + 1, 0.5], ["4611686018427387905", "0.5"]),
    "other keys": ([{"a": 1}, {"b": 2}], ['{"a":1}', '{"b":2}']),
    "no keys": ([{}, None], ["{}", None]),
}


def test_a_column_keeps_its_values_or_else_their_json_text(json_columns_from):
    given = {"text": ["a", "b"], **KEPT, **{name: values for name, (values, _) in AS_TEXT.items()}}
    found = json_columns_from(jsonl({name: values[row] for name, values in given.items()} for row in (0, 1)))
    expected = KEPT | {name: texts for name, (_, texts) in AS_TEXT.items()}
    assert {name: found[name] for name in expected} == expected


def test_a_bad_row_fails_alone_and_a_missing_key_is_empty(json_columns_from):
    lines = [
        '{"text": "a", "n": NaN}',
        '{"text": "cut',
        "7",
        '{"text": "\\ud83d"}',
        '{"text": "b", "late": 1}',
    ]
    found = json_columns_from("\n".join(lines), template="{text}{n}{late}")
    assert found["reply"] == ["a", None, None, None, "b1"]
    assert [error and error[:15] for error in found["error"]] == [
        None,
        *(f"Line {line}: The row" for line in (2, 3, 4)),
        None,
    ]


def test_requests_keep_their_own_settings_and_other_keys_are_only_columns(json_columns_from):
    lines = [
        {"prompt": "a\r\n", "seed": 1, "topic": "x", "url": "/pages/1"},
        {
            "custom_id": "b",
            "url": "/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": "b"}], "seed": 2},
        },
        {"prompt": '{"c": 1}', "response_format": {"type": "json_object"}},
        {"prompt": "d", "n": 2},
        {"prompt": ["e", "f"]},
        {"input": "g"},
        {"url": "/v1/messages", "system": "h", "messages": [{"role": "user", "content": "i"}]},
    ]
    found = json_columns_from(jsonl(lines), template=None, echo=(echo := Echo()))
    assert echo.prompts == found["reply"][:3] == ["a\r\n", "b", '{"c": 1}']
    assert (found["seed_2"][:3], found["topic"][0], found["c"][:3]) == ([1, 2, 7], "x", [None, None, 1])
    assert found["error"][3:] == [
        "Line 4: A row has room for one reply, so n must be 1.",
        "Line 5: A row has room for one reply, so prompt must be one prompt.",
        "Line 6: The row has no prompt and no messages.",
        'Line 7: A row is a chat or a completion, and cannot go to "/v1/messages".',
    ]


def test_rows_whose_body_is_text_are_not_taken_for_requests(json_columns_from):
    with pytest.raises(SetupError, match=r"no column prompt or messages\. Its columns are 'title', 'body'"):
        json_columns_from(jsonl([{"title": "a", "body": "b"}]), template=None)


def test_csv_under_another_name_needs_its_separator(columns_from):
    with pytest.raises(SetupError, match="If it is CSV, give --separator"):
        columns_from("id,text\n1,a\n", "in.txt")
    assert columns_from("id,text\n1,a\n", "in.txt", separator=",")["reply"] == ["a"]


def test_rows_that_each_bring_new_keys_are_refused(json_columns_from):
    with pytest.raises(SetupError, match="more than 4,096 different keys"):
        json_columns_from(jsonl({"text": "a", str(number): 1} for number in range(5000)))
