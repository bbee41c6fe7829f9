import gzip
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sameseed.core.errors import SetupError
from sameseed.frontend.batch import records
from tests.support.batches import jsonl, results, run

CHAT = {"messages": [{"role": "user", "content": "第五项修炼 😀"}]}
REQUESTS = [
    {"prompt": 'one\u2028two\u0085 "[{,\\'},
    {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": CHAT},
    CHAT,
    {"custom_id": 7, "input": "Hello"},
]
CLEAN = jsonl(REQUESTS)
FORMS = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files with boms": "".join("\ufeff" + jsonl([each]) for each in REQUESTS).encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": CLEAN.rstrip("\n").encode(),
    "escapes": "\n".join(map(json.dumps, REQUESTS)).encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "array": json.dumps(REQUESTS, ensure_ascii=False).encode(),
    "indented array": json.dumps(REQUESTS, indent=2).encode(),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in REQUESTS).encode(),
    "all at once": gzip.compress(json.dumps(REQUESTS, indent=1).replace("\n", "\r\n").encode("utf-16")),
}


@pytest.fixture
def answer(model, tmp_path):
    def answer(data, **settings):
        (tmp_path / "in").write_bytes(data)
        run(model, tmp_path / "in", tmp_path / "out", **settings)
        return results(tmp_path / "out")

    return answer


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_file_gives_the_same_results(answer, form):
    bodies = {name: result["response"]["body"] for name, result in answer(FORMS[form]).items()}
    assert {name: (body["url"], body["request"]) for name, body in bodies.items()} == {
        "line-1": ("/v1/completions", REQUESTS[0]),
        "chat": ("/v1/chat/completions", CHAT),
        "line-3": ("/v1/chat/completions", CHAT),
        7: ("/v1/responses", {"input": "Hello"}),
    }


BAD_LINES = {
    b'{"prompt": "cut': "not valid JSON",
    b"{": "not valid JSON",
    b"[1, 2": "must be a JSON object",
    b'[{"prompt": "x"}]': "must be a JSON object",
    b'{"prompt": "caf\xe9"}': "Character 16 is not Unicode",
    b'{"prompt": "x", "temperature": NaN}': "temperature must be a finite number",
    b'{"prompt": "%b"}' % (b"x" * 200_000): "too long",
    b'{"promt": "x"}': "needs messages, prompt or input",
    b'{"custom_id": [], "prompt": "x"}': "custom_id must be a string",
    b'{"method": "GET", "body": {"prompt": "x"}}': "must be POST",
    b'{"customid": "x", "body": {"prompt": "x"}}': "Did you mean custom_id?",
    b'{"id": "x", "body": {"prompt": "x"}}': "Did you mean custom_id?",
    b'{"seed": 1, "body": {"prompt": "x"}}': "go inside body",
    b'{"body": "x"}': "body must be a JSON object",
}


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("bad", BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_line_fails_alone_with_its_line_number(answer, bad, position):
    lines = [b'{"prompt": "good"}'] * 2
    lines.insert(position, bad)
    found = answer(b"\n\n".join(lines), max_body_bytes=100)
    error = found.pop(f"line-{position + 1}")["error"]
    assert error["line"] == 2 * position + 1
    assert error["message"].startswith(f"Line {error['line']}: ")
    assert BAD_LINES[bad] in error["message"]
    assert [(each["error"], each["response"]["status_code"]) for each in found.values()] == [(None, 200)] * 2


def test_a_repeated_id_fails_and_leaves_the_first_its_result(answer):
    found = answer(jsonl({"custom_id": name, "prompt": str(n)} for n, name in enumerate("abaa")).encode())
    assert found["a"]["response"]["body"]["request"] == {"prompt": "0"}
    assert found["b"]["error"] is None
    assert [found[f"line-{n}"]["error"]["message"] for n in (3, 4)] == [
        f'Line {n}: An earlier line has custom_id "a".' for n in (3, 4)
    ]


def test_a_bad_element_of_an_array_fails_alone(answer):
    elements = ['{"prompt": oops}', "3", json.dumps({"prompt": "x" * 200_000}), '{"prompt": "good"}']
    found = answer(("[\n" + ",\n".join(elements) + "\n]").encode(), max_body_bytes=100)
    assert [each["error"] and each["error"]["line"] for each in found.values()] == [2, 3, 4, None]


def test_utf_16_that_is_cut_inside_a_character_loses_only_its_last_line(answer):
    found = answer(CLEAN.encode("utf-16")[:-5])
    assert [name for name, each in found.items() if each["error"]] == ["line-4"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "holds no requests"),
        (b"[ ]\n", "holds no requests"),
        (gzip.compress(CLEAN.encode())[:-20], "gzip data is damaged"),
        (b'[\n{"prompt": "a"},\n{"prompt": "b",\n{"prompt": "c"}\n]', "go wrong in line 3"),
    ],
)
def test_a_file_that_cannot_be_read_whole_is_refused_before_anything_runs(answer, tmp_path, data, reason):
    with pytest.raises(SetupError, match=reason):
        answer(data)
    assert not (tmp_path / "out").exists()


def test_an_encoding_can_be_named(answer):
    found = answer('{"prompt": "café"}'.encode("cp1252"), flags={"encoding": "cp1252"})
    assert found["line-1"]["response"]["body"]["request"] == {"prompt": "café"}


def test_the_input_may_be_a_pipe(model, tmp_path):
    reading, writing = os.pipe()
    os.write(writing, FORMS["all at once"])
    os.close(writing)
    run(model, f"/dev/fd/{reading}", tmp_path / "out")
    os.close(reading)
    assert len(results(tmp_path / "out")) == len(REQUESTS)


AWKWARD = st.text('\\"[]{},\n a😀', max_size=6)
VALUES = st.recursive(
    AWKWARD | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner)
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(2, 9))
def test_an_array_is_cut_as_json_reads_it_wherever_the_chunks_end(values, indent, chunk):
    file = io.BytesIO(json.dumps(values, indent=indent, ensure_ascii=False).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "CHUNK", chunk)
        assert [json.loads(record.text) for record in records.Records(file, 1 << 20)] == values
